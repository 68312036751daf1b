"""The default method, `search.space: builtin` and `search.try_first`."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtune
from packtune.errors import BadInput
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.presets import PRESETS, Task
from packtune.hyperparameters.registry import ALGORITHMS
from packtune.hyperparameters.spaces import SPACES
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.axes import Axis
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import tiny
from tests.sweeps.made_up_search import play, searching

RATE = {"lr": {"loguniform": [1e-4, 1e-2]}}
VECTORS = EnvFacts(4, "discrete", 2, shape=(4,))
FRAMES = replace(VECTORS, observation_size=84 * 84 * 4, shape=(84, 84, 4), uint8=True)
AXES = [
    Axis("uniform", [-1.0, 3.0]),
    Axis("loguniform", [1e-5, 0.1]),
    Axis("one_minus_loguniform", [0.8, 0.9997]),
    Axis("int", [1, 7]),
    Axis("logint", [3, 900]),
    Axis("logint", [64, 1024], multiple_of=64),
    Axis("pow2", [32, 512]),
    Axis("choice", [0.0, 0.1, 3]),
]


def builtin(env="CartPole-v1", params=None, steps=50_000, search=None, **keys):
    search = {"space": "builtin", "samples": 8} | (search or {})
    return {"env": env, "params": params or {}, "search": search, "stop": {"steps": steps}} | keys


def test_a_spec_that_samples_and_names_no_method_gets_auto():
    sampled = load_spec(tiny(RATE))
    assert (sampled.search.method, sampled.seeds) == ("auto", [1, 2, 3, 4, 5])
    assert load_spec(sampled.written()) == sampled
    assert load_spec(tiny(RATE, seeds=2)).seeds == [1, 2]
    assert load_spec(tiny(), ["lr={loguniform: [0.1, 1]}"]).search.method == "auto"
    for spec in (tiny({"lr": {"grid": [0.1, 1]}}), tiny(RATE, search={"method": "grid"})):
        assert (load_spec(spec).search.method, load_spec(spec).seeds) == ("grid", [1])


@given(st.sampled_from(AXES), st.floats(0, 1, exclude_max=True))
def test_a_value_comes_back_from_its_position(axis, quantile):
    value = axis.at(quantile)
    assert axis.at(min(axis.quantile(value), 1 - 1e-12)) == value
    assert axis.nearest(value) == value


@given(st.sampled_from(AXES), st.floats(-1e9, 1e9) | st.none() | st.just("text"))
def test_the_nearest_value_is_one_of_the_axis(axis, value):
    assert axis.holds(nearest := axis.nearest(value))
    assert axis.nearest(nearest) == nearest


@pytest.mark.parametrize("facts", [VECTORS, FRAMES], ids=["vectors", "frames"])
@pytest.mark.parametrize("algorithm", SPACES)
def test_each_space_is_valid_and_holds_the_preset(algorithm, facts):
    task = Task(facts, {}, 200_000)
    written = SPACES[algorithm](task)
    axes = load_spec(builtin(params=written, algorithm=algorithm)).params
    preset = PRESETS["fast"].get(algorithm, lambda task: {})(task)
    values = ALGORITHMS[algorithm].defaults() | preset
    assert all(axis.nearest(values[name]) == values[name] for name, axis in axes.items())


def test_params_override_the_builtin_space_in_part():
    spec = prepare(builtin(params={"gamma": 0.9, "lr": {"choice": [0.1, 0.2]}})).spec
    assert spec.preset == "fast"
    assert spec.params["lr"].values == [0.1, 0.2]
    assert "gamma" not in spec.searched
    assert {"lambda_", "num_epochs", "train_batch_size"} < set(spec.searched)
    assert prepare(spec.written()).spec.written() == spec.written()


@pytest.mark.parametrize(("steps", "sizes"), [(50_000, [512, 4096]), (11_000, [512, 2048])])
def test_batches_are_no_larger_than_a_run_has_room_for(steps, sizes):
    assert prepare(builtin(steps=steps)).spec.params["train_batch_size"].values == sizes
    assert "train_batch_size" not in prepare(builtin(steps=4000)).spec.params


def test_each_algorithm_of_a_sweep_gets_its_own_ranges():
    spec = builtin(params={"gamma": 0.9}, algorithm={"grid": ["PPO", "DQN"]})
    searched = prepare(spec).spec.searched
    assert {"PPO.lr", "DQN.lr", "DQN.n_step"} < set(searched)
    assert not [name for name in searched if name.endswith("gamma")]


@pytest.mark.slow
def test_images_get_their_own_ranges():
    spec = prepare(builtin("ALE/Pong-v5", steps=10**6)).spec
    assert spec.params["lr"].values == [3e-5, 2e-3]


def test_guesses_come_first_and_the_rest_of_each_is_the_presets():
    search = {"method": "random", "try_first": [{"lr": 3e-4}, {"lambda": 0.9, "num_epochs": 10}]}
    configs = packtune.expand(builtin(search=search))
    assert configs[["lr", "lambda_", "num_epochs", "gamma"]][:2].to_numpy().tolist() == [
        [3e-4, 0.95, 5, 0.99],
        [4e-3, 0.9, 10, 0.99],
    ]
    plain = packtune.expand(builtin(search={"method": "random"}))
    assert list(configs["config_id"][2:]) == list(plain["config_id"][:6])


@pytest.mark.parametrize("method", ["auto", "optuna"])
def test_adaptive_searches_try_the_guesses_first(tmp_path, method):
    params = {"lr": RATE["lr"], "gamma": {"uniform": [0.5, 0.9]}}
    spec = searching(params, method=method, samples=5, seeds=1, try_first=[{"lr": 1.234567e-3}])
    first = play(spec, tmp_path)[1][0].run.params
    assert (first.lr, first.gamma) == (1.234567e-3, 0.9), "the default 0.99 is moved into the range"


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (builtin(search={"try_first": [{"lr": 0.5}]}), r"try_first\[0\]\.lr: 0.5 is not within"),
        (builtin(search={"try_first": {"train_batch_size": 1000}}), "1000 is not within"),
        (builtin(search={"try_first": {"lr": "fast"}}), "'fast' is not within"),
        (builtin(search={"try_first": {"gama": 0.9}}), "has no range.*did you mean 'gamma'"),
        (builtin(params={"lr": 0.1}, search={"try_first": {"lr": 0.1}}), "is fixed under params"),
        (builtin(search={"try_first": [{}] * 9}), "9 guesses count towards search.samples"),
        (builtin(search={"try_first": {"lr": 0.01}}, exclude=[{"lr": 0.01}]), "exclude leaves"),
        (builtin(search={"method": "grid", "samples": None}), "search.space: it has ranges"),
        (builtin(search={"space": "mine"}), "search.space: "),
        (builtin(algorithm="APPO"), "none for APPO"),
    ],
)
def test_a_faulty_start_is_refused(spec, message):
    with pytest.raises(BadInput, match=message):
        prepare(spec)
