import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.errors import BadInput
from packtune.search_spaces.schema.axes import Axis
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import BY_SCORE, probe, tiny
from tests.probe_envs import Switchable


def values(spec, *names):
    return [
        tuple(getattr(config.params, name) for name in names) for config in prepare(spec).configs
    ]


def ids(spec):
    return [run.run_id for run in prepare(spec).runs]


def test_a_runner_share_counts_only_where_there_are_runners():
    grid = {"num_env_runners": {"grid": [0, 2]}, "num_gpus_per_env_runner": {"grid": [0.1, 0.2]}}
    assert values(tiny(grid), *grid) == [(0, 0.0), (2, 0.1), (2, 0.2)]


def test_a_parameter_with_no_effect_anywhere_is_pointed_out():
    assert "has no effect" in prepare(tiny({"num_gpus_per_env_runner": 0.1})).warnings[0]


def test_conditions_and_exclusions():
    params = {
        "gamma": {"grid": [0.5, 0.9], "when": {"lr": {"min": 0.15}}},
        "lr": {"grid": [0.1, 0.2, 0.3]},
    }
    spec = tiny(params, exclude=[{"lr": 0.3, "gamma": [0.5, 0.6]}])
    assert set(values(spec, "lr", "gamma")) == {(0.1, 0.99), (0.2, 0.5), (0.2, 0.9), (0.3, 0.9)}
    assert len(ids(spec)) == 4


def test_a_condition_on_a_list_parameter():
    params = {"fcnet_hiddens": {"grid": [[8], [8, 8]]}}
    assert values(tiny(params, exclude=[{"fcnet_hiddens": [8, 8]}]), *params) == [([8],)]


def test_circular_conditions_are_refused():
    params = {"lr": {"value": 1, "when": {"gamma": 1}}, "gamma": {"value": 1, "when": {"lr": 1}}}
    with pytest.raises(BadInput, match="circle"):
        prepare(tiny(params))


def test_only_the_impossible_points_are_refused():
    configs = prepare(tiny({"minibatch_size": {"grid": [64, 256]}})).configs
    assert [len(config.refusals) for config in configs] == [0, 1]


@pytest.mark.parametrize(
    ("spec", "engine"),
    [
        (tiny(), "fused"),
        (tiny({"num_env_runners": 1}), "rllib"),
        (tiny(rllib={"batch_mode": "complete_episodes"}), "rllib"),
        (tiny(env=probe("ManyButtons")), "fused"),
        (tiny(algorithm="APPO") | {"params": {}}, "rllib"),
    ],
)
def test_auto_picks_the_fused_engine_wherever_it_applies(spec, engine):
    assert prepare(spec).configs[0].engine.name == engine


@pytest.mark.parametrize(
    ("params", "engine"),
    [({"num_env_runners": 1}, "fused"), ({"normalize_rewards": True}, "rllib")],
)
def test_an_engine_refuses_what_it_does_not_honour(params, engine):
    with pytest.raises(BadInput, match="needs the"):
        prepare(tiny(params, engine=engine))


def test_where_no_engine_has_all_that_a_config_sets_both_causes_are_named():
    both = (
        "normalize_rewards=True needs the fused engine, and num_learners=1 needs the rllib engine"
    )
    with pytest.raises(BadInput, match=both):
        prepare(tiny({"normalize_rewards": True, "num_learners": 1}))


def test_each_config_is_judged_by_the_env_under_its_own_settings():
    params = {"model": "nature_cnn", "env_config.side": {"grid": [36, 8]}}
    large, small = prepare(tiny(params, env=probe("Beacon"), search=BY_SCORE)).configs
    assert (large.env.facts.shape, small.env.facts.shape) == ((36, 36, 3), (8, 8, 3))
    assert not large.refusals
    assert "at least 36 x 36" in small.refusals[0].reason


def switchable(params, **search):
    return prepare(
        tiny(params, env="tests.probe_envs:Switchable", search=BY_SCORE | search)
    ).configs


def test_a_setting_that_is_only_idle_on_a_later_env_is_not_refused():
    params = {"free_log_std": True, "env_config.discrete": {"grid": [False, True]}}
    assert [config.refusals for config in switchable(params)] == [(), ()]
    with pytest.raises(BadInput, match="free_log_std needs an env with Box actions"):
        switchable(params | {"env_config.discrete": True})


def test_an_env_is_built_for_each_listed_value_and_not_for_each_sampled_float(monkeypatch):
    monkeypatch.setattr(Switchable, "builds", 0)
    monkeypatch.setattr("packtune.sweeps.preparation.equal_terms.rewards_differ", lambda *_: False)
    params = {
        "env_config.wind": {"uniform": [0, 1]},
        "env_config.discrete": {"grid": [False, True]},
    }
    configs = switchable(params, method="random", samples=9)
    assert (len({config.env.settings["wind"] for config in configs}), Switchable.builds) == (9, 2)


def test_a_later_env_that_exits_or_changes_its_settings_leaves_the_configs_alone():
    assert len(switchable({"env_config.discrete": {"grid": [False, "exit"]}})) == 2
    later = switchable({"env_config.options": {"grid": [None, {"a": 2}]}})[1]
    assert later.params.env_config == {"options": {"a": 2}}


def test_an_id_covers_what_is_learnt_and_nothing_else():
    same = [
        tiny(stop={"steps": 5, "reward": 1}, name="other"),
        tiny({"num_gpus": 0.5, "gamma": 0.99}),
        tiny({"lr": {"grid": [0.001]}}),
        tiny({"use_kl_loss": True, "final_lr": 0.1}),
    ]
    assert all(ids(spec) == ids(tiny()) for spec in same)
    different = [
        tiny(),
        tiny(seeds=[2]),
        tiny({"gamma": 0.9}),
        tiny(engine="rllib"),
        tiny(env_config={"sutton_barto_reward": True}),
        tiny({"lr_schedule": "linear"}, stop={"steps": 100}),
        tiny({"lr_schedule": "linear"}, stop={"steps": 200}),
    ]
    assert len({ids(spec)[0] for spec in different}) == len(different)


def test_searched_shares_get_a_run_each():
    assert len(set(ids(tiny({"num_gpus": {"grid": [0.25, "1/2"]}})))) == 2


def random_search(samples, seed=0, **params):
    return tiny(params, search={"method": "random", "samples": samples, "seed": seed})


@given(st.integers(1, 8), st.integers(0, 2**40))
def test_more_samples_extend_a_seeded_random_search(samples, seed):
    space = {"lr": {"loguniform": [1e-5, 1e-1]}, "gamma": {"grid": [0.9, 0.99]}}
    fewer, more = (ids(random_search(count, seed, **space)) for count in (samples, samples + 2))
    assert len(fewer) == 2 * samples
    assert more[: len(fewer)] == fewer
    assert not set(fewer) & set(ids(random_search(samples, seed + 1, **space)))


def test_a_small_space_ends_when_it_is_used_up():
    spec = random_search(50, num_epochs={"int": [1, 3]}, minibatch_size={"pow2": [16, 32]})
    found = values(spec, "num_epochs", "minibatch_size")
    assert sorted(found) == [(epochs, size) for epochs in (1, 2, 3) for size in (16, 32)]


@given(
    st.sampled_from(
        [
            Axis("uniform", [-1.5, 2.0]),
            Axis("loguniform", [1.2345678e-5, 0.1]),
            Axis("one_minus_loguniform", [0.9, 0.9999]),
            Axis("int", [-2, 7]),
            Axis("logint", [1, 1000]),
            Axis("pow2", [4, 64]),
        ]
    ),
    st.lists(st.floats(0, 1, exclude_max=True), min_size=2, max_size=2).map(sorted),
)
def test_a_range_rises_with_its_quantile_and_keeps_its_bounds(axis, quantiles):
    assert axis.values[0] <= axis.at(quantiles[0]) <= axis.at(quantiles[1]) <= axis.values[1]


def test_the_middle_of_each_range():
    assert Axis("loguniform", [1e-4, 1e-2]).at(0.5) == 1e-3
    assert Axis("one_minus_loguniform", [0.9, 0.999]).at(0.5) == 0.99
    assert Axis("pow2", [4, 64]).at(0.5) == 16
