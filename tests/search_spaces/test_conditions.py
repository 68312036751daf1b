"""A value whose condition fails is seen by nothing."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import packtune
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import SpecReader
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
from tests.helpers import MODELS, prepare_as_stored, written

RATES = {"lr": {"grid": [1e-4, 1e-3]}}
# Values that a preset, or another parameter's default, follows.
FOLLOWED = {
    "num_envs_per_env_runner": 16,
    "train_batch_size": 128,
    "clip_param": 0.05,
    "model": f"{MODELS}:Small",
    "use_kl_loss": False,
    "lr_schedule": "linear",
}


def spec_of(params, **keys):
    return {"env": "CartPole-v1", "stop": {"steps": 100_000}, "params": params} | keys


def at_high_rate(value):
    return {"value": value, "when": {"lr": 1e-3}}


MORE_ENVS = spec_of(RATES | {"num_envs_per_env_runner": at_high_rate(16)}, preset="sb3")


def test_a_presets_batch_follows_the_envs_that_a_config_has():
    assert list(packtune.expand(MORE_ENVS)["train_batch_size"]) == [2048, 32_768]


def test_a_stored_sweep_keeps_the_batch_that_its_ids_hash():
    configs = prepare_as_stored(MORE_ENVS).configs
    assert [each.params.train_batch_size for each in configs] == [32_768, 32_768]
    assert [each.params.num_envs_per_env_runner for each in configs] == [1, 16]


@settings(max_examples=25, deadline=None)
@given(
    preset=st.sampled_from([None, "fast", "sb3", "cleanrl"]),
    is_conditional=st.dictionaries(st.sampled_from(sorted(FOLLOWED)), st.booleans(), min_size=1),
)
def test_a_config_is_that_of_a_spec_with_just_the_values_that_hold(preset, is_conditional):
    every = {name: FOLLOWED[name] for name in is_conditional}
    plain = {name: value for name, value in every.items() if not is_conditional[name]}
    params = RATES | {name: at_high_rate(value) for name, value in every.items()} | plain
    configs = prepare(spec_of(params, preset=preset)).configs
    for config, own in zip(configs, [plain | {"lr": 1e-4}, every | {"lr": 1e-3}], strict=True):
        (alone,) = prepare(spec_of(own, preset=preset)).configs
        assert (config.params, config.config_id) == (alone.params, alone.config_id)


def test_the_default_model_gives_way_to_rllib_where_the_specs_own_is_left_out():
    env = {"env": written("Screen"), "env_config": {"pixels": 36}, "algorithm": "DQN"}
    params = RATES | {"model": at_high_rate("mlp"), "num_env_runners": 1}
    configs = prepare(spec_of(params) | env).configs
    assert [(each.params.model, each.refusals) for each in configs] == [("mlp", ())] * 2


def test_an_envs_default_model_does_not_see_it():
    """Under routing rule 3, an image within a Dict gets an MLP where it is normalised."""
    params = RATES | {"normalize_observations": at_high_rate(True)}
    reader = SpecReader(spec_of(params, env=written("Dashboard")))
    configs = prepare_spec(reader.spec, reader.document, routing=3).configs
    assert [each.params.model for each in configs] == ["nature_cnn", "mlp"]


def test_another_condition_does_not_see_a_value_that_has_no_effect():
    params = {"use_kl_loss": {"grid": [False, True]}, "kl_coeff": 0.5}
    params["gamma"] = {"value": 0.9, "when": {"kl_coeff": 0.5}}
    assert list(packtune.expand(spec_of(params))["gamma"]) == [0.99, 0.9]


def test_a_condition_reads_a_presets_value_as_the_config_has_it():
    params = MORE_ENVS["params"] | {"gamma": {"value": 0.9, "when": {"train_batch_size": 2048}}}
    assert list(packtune.expand(MORE_ENVS | {"params": params})["gamma"]) == [0.9, 0.99]


def test_an_algorithms_own_entry_hides_the_plain_one_only_where_it_holds():
    params = {"gamma": {"grid": [0.9, 0.99]}, "lr": 3e-3}
    params["DQN.lr"] = {"value": 1e-5, "when": {"gamma": 0.9}}
    configs = prepare(spec_of(params, algorithm={"grid": ["PPO", "DQN"]})).configs
    rates = {(each.params.algorithm, each.params.gamma): each.params.lr for each in configs}
    assert rates == {
        ("PPO", 0.9): 3e-3,
        ("PPO", 0.99): 3e-3,
        ("DQN", 0.9): 1e-5,
        ("DQN", 0.99): 3e-3,
    }


def test_a_value_that_undoes_its_own_condition_is_refused():
    envs = {"value": 16, "when": {"train_batch_size": 2048, "lr": 1e-3}}
    with pytest.raises(BadInput, match=r"num_envs_per_env_runner: .*give train_batch_size a value"):
        prepare(spec_of(RATES | {"num_envs_per_env_runner": envs}, preset="sb3"))
