"""An env's action mask is used, or the spec says that it is not."""

import pytest

import packtune
from packtune.errors import BadInput
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, prepare_as_stored, tiny, tiny_ppg, tiny_replay, train
from tests.written_envs import LENGTH

MASKED = "tests.input_envs:OneLegal"


def bare(params=None, **keys):
    return {"env": MASKED, "stop": {"steps": 20_000}, "params": params or {}} | keys


@pytest.mark.parametrize(
    "spec", [tiny(), tiny_ppg(), tiny_replay("DQN")], ids=["PPO", "PPG", "DQN"]
)
def test_every_action_is_legal_by_default(tmp_path, spec):
    run = train(spec | {"env": MASKED, "final_evaluation": {"episodes": 2}}, tmp_path).runs.iloc[0]
    assert (run["score"], run["evaluation.score"]) == (LENGTH, LENGTH)


def test_the_default_is_the_config_that_says_true():
    default, said, off = (
        prepare(bare(each)) for each in ({}, {"action_mask": True}, {"action_mask": False})
    )
    assert default.configs[0].config_id == said.configs[0].config_id != off.configs[0].config_id
    assert default.warnings == off.warnings == []


@pytest.mark.parametrize(
    "spec",
    [
        bare(engine="rllib"),
        bare({"num_env_runners": {"grid": [0, 1]}}),
        bare(algorithm={"grid": ["PPO", "APPO"]}),
        bare(algorithm="SAC"),
        bare(algorithm="DQN", engine="rllib", env="tests.input_envs:OneLegalOnScreen"),
        bare(engine="rllib", env=["CartPole-v1", MASKED]),
    ],
)
def test_where_a_config_cannot_use_it_the_spec_must_say_so(spec):
    with pytest.raises(BadInput, match=r"env: .*action_mask: false under params") as refused:
        prepare(spec)
    assert len(refused.value.problems) == 1
    configs = prepare(spec, ["action_mask=false"]).configs
    assert not any(each.refusals or each.params.action_mask for each in configs)


def test_each_env_and_each_setting_of_one_has_its_own_default():
    (config,) = prepare(bare(env=["CartPole-v1", MASKED])).configs
    assert [each.params.action_mask for each in config.on_each_env] == [False, True]
    searched = packtune.expand(bare({"env_config.tells": {"grid": [False, True]}}, search=BY_SCORE))
    assert list(searched["action_mask"]) == [False, True]


def test_a_setting_whose_condition_fails_leaves_the_default():
    params = {"lr": {"grid": [1e-4, 1e-3]}, "action_mask": {"value": False, "when": {"lr": 1e-3}}}
    assert list(packtune.expand(bare(params))["action_mask"]) == [True, False]


def test_a_policy_that_was_trained_without_masks_goes_on_with_them(tmp_path):
    train(tiny({"action_mask": False}, env=MASKED), tmp_path / "first")
    packtune.export(tmp_path / "first", tmp_path / "best", onnx=False)
    spec = tiny(env=MASKED, start_from=str(tmp_path / "best"))
    assert prepare(spec).configs[0].params.action_mask
    assert not prepare(spec, ["action_mask=false"]).configs[0].params.action_mask


def test_a_stored_sweep_keeps_its_ids_and_is_not_refused():
    def ids(prepared):
        assert not any(each.refusals for each in prepared.configs)
        return [each.config_id for each in prepared.configs]

    both = {"grid": ["PPO", "APPO"]}
    unmasked = ids(prepare(bare({"action_mask": False}, algorithm=both)))
    assert ids(prepare_as_stored(bare(algorithm=both))) == unmasked
    masked = ids(prepare_as_stored(bare({"action_mask": True}, algorithm=both)))
    assert masked == [*ids(prepare(bare())), unmasked[1]]
