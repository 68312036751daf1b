"""Tune's spaces and Optuna's distributions in a dict spec."""

from collections import Counter

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from ray import tune

import packtune
from packtune.search_spaces.reading.validation import load_spec
from tests.helpers import tiny

RANDOM = {"method": "random", "samples": 6}
SCRIPT = {"script": {"command": ["echo", "{params}"], "score": "score"}}


def written(space):
    return load_spec(SCRIPT | {"params": {"x": space}}).params["x"].written()


def problems(spec):
    with pytest.raises(packtune.BadInput) as raised:
        packtune.expand(spec)
    return str(raised.value).splitlines()


@pytest.mark.parametrize(
    ("name", "space", "form"),
    [
        ("lr", tune.loguniform(1e-4, 1e-2), {"loguniform": [1e-4, 1e-2]}),
        ("lambda", tune.uniform(0, 1), {"uniform": [0, 1]}),
        ("clip_param", tune.quniform(0.1, 0.4, 0.1), {"choice": [0.1, 0.2, 0.3, 0.4]}),
        ("minibatch_size", tune.quniform(32, 96, 32), {"choice": [32, 64, 96]}),
        ("num_epochs", tune.randint(1, 5), {"int": [1, 4]}),
        ("num_epochs", tune.lograndint(1, 33), {"logint": [1, 32]}),
        ("num_epochs", tune.qrandint(3, 12, 4), {"choice": [4, 8, 12]}),
        ("lr", tune.qloguniform(0.01, 1, 0.01), {"loguniform": [0.01, 1], "multiple_of": 0.01}),
        ("num_epochs", tune.qlograndint(3, 30, 4), {"logint": [4, 28], "multiple_of": 4}),
        ("fcnet_hiddens", tune.choice([(8,), (8, 8)]), {"choice": [[8], [8, 8]]}),
        ("lr", tune.grid_search(np.array([0.1, 0.2])), {"grid": [0.1, 0.2]}),
        ("lr", FloatDistribution(1e-4, 1e-2, log=True), {"loguniform": [1e-4, 1e-2]}),
        ("gamma", FloatDistribution(0.9, 0.99), {"uniform": [0.9, 0.99]}),
        ("gamma", FloatDistribution(0.85, 0.95, step=0.1), {"choice": [0.85, 0.95]}),
        ("num_epochs", IntDistribution(1, 5), {"int": [1, 5]}),
        ("num_epochs", IntDistribution(1, 32, log=True), {"logint": [1, 32]}),
        ("num_epochs", IntDistribution(3, 11, step=4), {"choice": [3, 7, 11]}),
        ("grad_clip", CategoricalDistribution([None, 0.5]), {"choice": [None, 0.5]}),
    ],
)
def test_a_space_is_its_written_form_and_has_the_same_ids(name, space, form):
    ours, theirs = (tiny({name: each}, search=RANDOM) for each in (form, space))
    assert load_spec(theirs) == load_spec(ours)
    assert list(packtune.expand(theirs)["config_id"]) == list(packtune.expand(ours)["config_id"])


def values_of(form):
    ((kind, values),) = form.items()
    return values if kind == "choice" else list(range(values[0], values[1] + 1))


@given(st.integers(-9, 9), st.integers(4, 12), st.integers(1, 4))
def test_whole_numbers_are_those_that_tune_draws(low, width, step):
    spaces = [tune.randint(low, low + width), tune.qrandint(low, low + width, step)]
    if low > 0:
        spaces += [tune.lograndint(low, low + width), tune.qlograndint(low, low + width, 1)]
    for space in spaces:
        assert values_of(written(space)) == sorted(set(space.sample(size=600, random_state=0)))


@given(st.integers(-9, 9), st.integers(1, 9), st.sampled_from([0.1, 0.05, 1 / 3, 5e-5, 2.5]))
def test_stepped_floats_are_those_that_tune_draws(first, count, step):
    space = tune.quniform(first * step, (first + count) * step, step)
    drawn = sorted(set(space.sample(size=400, random_state=0)))
    assert values_of(written(space)) == pytest.approx(drawn, rel=1e-12, abs=0)


@pytest.mark.parametrize(
    ("space", "tolerance"),
    [
        (tune.qloguniform(1e-4, 1e-3, 5e-5), 0.01),
        (tune.qloguniform(2**21, 2**23, 2**20), 0.01),
        # Tune rounds whole numbers down, so its lowest has 35% of the draws, and ours 42%.
        (tune.qlograndint(10, 100, 16), 0.08),
    ],
)
def test_a_logarithmic_range_with_a_step_has_tunes_values_and_weights(space, tolerance):
    spec = load_spec(SCRIPT | {"params": {"x": space}})
    assert load_spec(spec.written()) == spec
    ours = Counter(spec.params["x"].at(index / 20_000) for index in range(20_000))
    tunes = Counter(round(each, 9) for each in space.sample(size=20_000, random_state=0))
    assert dict(ours) == pytest.approx(dict(tunes), abs=tolerance * 20_000)


@pytest.mark.usefixtures("without_ray")
def test_optuna_keeps_to_the_steps_of_a_space(tmp_path):
    params = {
        "lr": tune.qloguniform(1e-3, 1e-1, 1e-3),
        "gamma": FloatDistribution(0.5, 1, step=0.25),
    }
    spec = tiny(params, search={"samples": 4, "batch": 2}, stop={"iterations": 1}, loggers=[])
    configs = packtune.run(spec, tmp_path).configs
    assert len(configs) == 4
    assert set(configs["lr"]) <= {count / 1000 for count in range(1, 101)}
    assert set(configs["gamma"]) <= {0.5, 0.75, 1}


@pytest.mark.parametrize(
    ("keys", "advice"),
    [
        ({"params": {"lr": tune.randn(0.5, 0.1)}}, "params.lr: .* tune.uniform.0.3, 0.7."),
        ({"params": {"lr": tune.qrandn(0.5, 0.1, 0.1)}}, "no normal distribution"),
        ({"params": {"lr": tune.sample_from(lambda _: 1)}}, "use 'when' or 'exclude'"),
        ({"params": {"lr": {"uniform": [0.1, 1], "multiple_of": 0.1}}}, "under choice"),
        ({"params": {"lr": {"loguniform": [0.15, 1], "multiple_of": 0.1}}}, "both ends"),
        ({"params": {"lr": {"loguniform": [0.1, 1], "multiple_of": 0}}}, "above 0"),
        ({"params": {"num_epochs": {"logint": [3, 9], "multiple_of": 1.5}}}, "a whole number"),
        ({"params": {"lr": tune.quniform(0, 1, 1e-12)}}, "1,000,000,000,001 values"),
        ({"params": {"num_epochs": tune.randint(3, 3)}}, "leaves out the upper end"),
        ({"params": {"num_epochs": tune.qrandint(5, 7, 4)}}, "no multiple of its step"),
        ({"params": {"num_epochs": tune.uniform(1, 5)}}, "is a whole number"),
        ({"params": {"lr": tune.grid_search(0.1)}}, "takes a list"),
        ({"params": {"lr": tune.choice([0.1, tune.uniform(0, 1)])}}, "a parameter of its own"),
        ({"params": {"lr": {"grid": [0.1, tune.choice([1])]}}}, "a parameter of its own"),
        ({"params": {"fcnet_hiddens": [tune.randint(1, 999)] * 9}}, "at most 2,000 combinations"),
        ({"env_config": {"a": {"b": tune.uniform(0, 1)}}}, "env_config.a: a value is searched"),
        ({"env_config": tune.grid_search([{}, {}])}, "give each setting its own space"),
        ({"stop": {"steps": tune.choice([1000, 2000])}}, "stop: a space cannot stand here"),
        ({"seeds": tune.randint(1, 9)}, "seeds: write a plain list"),
        ({"env": tune.grid_search(["CartPole-v1", "Acrobot-v1"])}, "env: write a plain list"),
    ],
)
def test_a_space_with_no_equivalent_gets_one_message_with_what_to_write(keys, advice):
    with pytest.raises(packtune.BadInput, match=advice) as raised:
        load_spec(tiny(**keys, search=RANDOM))
    assert "\n" not in str(raised.value)


GRID, FLAGS = tune.grid_search([8, 16]), tune.grid_search([False, True])
LIMIT = "gymnasium.wrappers.common:TimeLimit"


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            tiny(env_config={"a": FLAGS, "b": 1}, rllib={"c": GRID}),
            tiny(
                {"env_config.a": {"grid": [False, True]}, "rllib.c": {"grid": [8, 16]}},
                env_config={"b": 1},
            ),
        ),
        (
            tiny({"env_config": {"a": GRID, "b": {"c": 1}}}),
            tiny({"env_config.a": {"grid": [8, 16]}, "env_config.b": {"value": {"c": 1}}}),
        ),
        (
            tiny(env_config={"a": {"b": GRID, "c": 1}}),
            tiny({"env_config.a": {"grid": [{"b": 8, "c": 1}, {"b": 16, "c": 1}]}}),
        ),
        (
            tiny({"fcnet_hiddens": [tune.choice([8, 16]), tune.randint(4, 6)]}, search=RANDOM),
            tiny({"fcnet_hiddens": {"choice": [[8, 4], [8, 5], [16, 4], [16, 5]]}}, search=RANDOM),
        ),
        (
            tiny({"grad_clip": {"value": GRID, "when": {"lr": 1e-3}}}),
            tiny({"grad_clip": {"grid": [8, 16], "when": {"lr": 1e-3}}}),
        ),
        (
            tiny(algorithm=tune.grid_search(["PPO", "PPG"]), seeds=GRID),
            tiny(algorithm={"grid": ["PPO", "PPG"]}, seeds=[8, 16]),
        ),
        (
            tiny(wrappers=[{"use": gym.wrappers.TimeLimit, "max_episode_steps": GRID}]),
            tiny(wrappers={"grid": [[{"use": LIMIT, "max_episode_steps": n}] for n in (8, 16)]}),
        ),
        (
            SCRIPT | {"params": {"a": {"b": {"c": GRID}, "d": "adam"}}},
            SCRIPT | {"params": {"a.b.c": {"grid": [8, 16]}, "a.d": "adam"}},
        ),
        (
            {"trainer": "t.py:train", "params": {"env_config": {"b": GRID}}},
            {"trainer": "t.py:train", "params": {"env_config": {"grid": [{"b": 8}, {"b": 16}]}}},
        ),
    ],
)
def test_a_space_is_found_wherever_tune_would_find_it(theirs, ours):
    before = repr(theirs)
    assert load_spec(theirs).written() == load_spec(ours).written()
    assert repr(theirs) == before


def test_a_setting_may_not_be_given_twice():
    with pytest.raises(packtune.BadInput, match=r"env_config\.a is given twice"):
        load_spec(tiny({"env_config.a": 1}, env_config={"a": GRID}))


def test_without_a_method_a_space_is_searched_by_auto():
    def method(space, **search):
        return load_spec(tiny({"lr": space}, search=search)).search.method

    assert method(tune.uniform(0.1, 0.2), samples=4) == "auto"
    assert method(FloatDistribution(0.1, 0.2), samples=4) == "auto"
    assert method(tune.uniform(0.1, 0.2), method="pbt") == "pbt"
    assert method(GRID) == "grid"
    (problem,) = problems(tiny({"lr": tune.uniform(0.1, 0.2)}))
    assert "need a budget" in problem


@pytest.mark.slow
def test_the_spaces_within_an_rllib_config_are_searched():
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    config = PPOConfig().environment("CartPole-v1", env_config={"sutton_barto_reward": FLAGS})
    config.training(lr=tune.loguniform(1e-4, 1e-2), gamma=tune.uniform(0.8, 0.9))
    config.rl_module(model_config=DefaultModelConfig(fcnet_hiddens=[GRID])).debugging(seed=GRID)
    spec = {"rllib_config": config, "params": {"gamma": 0.5}, "stop": {"iterations": 1}}
    spec["search"] = {"method": "random", "samples": 1, "objective": "score"}
    read = load_spec(spec).written()
    assert read["seeds"] == [8, 16]
    assert read["params"] == {
        "env_config.sutton_barto_reward": {"grid": [False, True]},
        "lr": {"loguniform": [1e-4, 1e-2]},
        "gamma": 0.5,
        "model_config.fcnet_hiddens": {"grid": [[8], [16]]},
    }
    assert packtune.expand(spec)["skipped"].isna().tolist() == [True] * 4
