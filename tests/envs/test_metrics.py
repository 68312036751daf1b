"""Metrics from `info`: their arithmetic, on every kind of env, and the errors for missing ones."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from packtune.engines.trainer import IterationResult
from packtune.envs.stepping.metrics import episode_values, new_totals
from packtune.errors import BadInput
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.metrics import Metric
from packtune.search_spaces.schema.sections import Stop
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.bookkeeping import ActiveRun, Bookkeeper
from packtune.worker.jobs import Job
from tests.helpers import fingerprints, learnt, prepare_as_stored, tiny, tiny_replay, train

TOLLS = "tests.metric_envs:Tolls"
BY_HAND = {"sum": sum, "mean": np.mean, "max": max, "min": min}
METRICS = [{"cost": "sum"}, {"won": {"default": 0}}, {"early": "max"}]


@given(seed=st.integers(0, 999), cut=st.integers(1, 11), default=st.sampled_from([None, -1.0]))
def test_an_episodes_value_is_that_of_its_own_steps_however_they_are_split(seed, cut, default):
    draws, shape = np.random.default_rng(seed), (2, 12, 3)
    metrics = [Metric(name, name, default) for name in ("last", *BY_HAND)]
    values = np.where(draws.random(shape) < 0.3, np.nan, draws.integers(-9, 9, shape))
    done, real = draws.random(shape) < 0.3, draws.random(shape) < 0.9
    totals = new_totals(metrics, 2, 3)
    for part in (slice(cut), slice(cut, None)):
        steps = np.stack([values] * 5, axis=3)[:, part], done[:, part], real[:, part]
        found = episode_values(metrics, totals, *steps)
        expected = {each.name: [] for each in metrics}
        for run, step, env in np.argwhere(done & real):
            if step in range(12)[part]:
                ends = np.flatnonzero((done & real)[run, :step, env])
                own = slice(ends[-1] + 1 if len(ends) else 0, step + 1)
                seen = values[run, own, env][real[run, own, env]]
                seen = np.where(np.isnan(seen), default or np.nan, seen)
                expected["last"].append(seen[-1])
                for name, reduce in BY_HAND.items():
                    present = seen[~np.isnan(seen)]
                    expected[name].append(reduce(present) if len(present) else math.nan)
        np.testing.assert_equal(found, {n: np.array(each) for n, each in expected.items()})


def vector(mode):
    return tiny(env="tests.metric_envs:tolls", env_config={"mode": mode})


@pytest.mark.parametrize(
    "spec",
    [
        tiny(env=TOLLS),
        tiny({"compile": "eager", "use_lstm": True, "lstm_cell_size": 4}, env=TOLLS),
        *map(vector, ("NextStep", "SameStep", "Disabled")),
        tiny_replay("DQN", env=TOLLS),
        tiny_replay("DQN", {"n_step": 2}, env=TOLLS),
        pytest.param(tiny({"num_env_processes": 2}, env=TOLLS), marks=pytest.mark.slow),
        pytest.param(tiny(env=TOLLS, engine="rllib"), marks=pytest.mark.ray),
    ],
)
def test_training_and_evaluation_give_the_values_worked_out_by_hand(tmp_path, spec):
    more = {"metrics": METRICS, "final_evaluation": {"episodes": 20, "env_config": {}}}
    stop = {"iterations": 4, "window": 8}
    run = train(spec | more | {"stop": stop}, tmp_path).runs.iloc[0]
    for prefix in ("metrics", "evaluation"):
        assert [run[f"{prefix}.{name}"] for name in ("cost", "won", "early")] == [6, 0.5, 1]
    assert (run["evaluation.score"], run["notes"]) == (3, ())


def test_a_gpus_books_have_them_too(tmp_path, gpu_path):
    spec = tiny({"compile": "eager"}, env=TOLLS, metrics=METRICS, seeds=2, final_evaluation=True)
    sweep = train(spec, tmp_path)
    assert set(sweep.history["metrics.cost"]) == set(sweep.runs["evaluation.cost"]) == {6}


def test_measuring_changes_no_bit_and_resumes_in_mid_episode(tmp_path):
    plain = tiny({"train_batch_size": 68, "minibatch_size": 34}, env=TOLLS)
    spec = plain | {"metrics": METRICS, "final_evaluation": True}
    train(spec, tmp_path / "cut", ["stop.iterations=1"])
    whole = train(spec, tmp_path / "whole")
    assert learnt(train(spec, tmp_path / "cut")).equals(learnt(whole))
    assert set(whole.history["metrics.cost"]) == {6}
    train(plain, tmp_path / "gained", ["stop.iterations=1"])
    gained = train(spec, tmp_path / "gained")
    assert (
        fingerprints(gained) == fingerprints(whole) == fingerprints(train(plain, tmp_path / "no"))
    )
    np.testing.assert_equal(gained.history["metrics.cost"].to_numpy(), [np.nan, 6, 6])


@pytest.mark.parametrize("on_gpu_path", ["", "1"])
def test_a_flag_is_false_where_it_is_missing(tmp_path, monkeypatch, on_gpu_path):
    monkeypatch.setenv("PACKTUNE_GPU_PATH", on_gpu_path)
    spec = tiny(
        {"compile": "eager"}, env=TOLLS, metrics="won", stop={"iterations": 3, "window": 96}
    )
    run = train(spec, tmp_path).runs.iloc[0]
    assert (run["metrics.won"], run["notes"]) == (pytest.approx(0.5, abs=0.03), ())


def test_a_flag_that_no_episode_of_the_evaluation_gives_is_zero(tmp_path):
    evaluation = {"episodes": 3, "env_config": {"wins_every": 10**9}}
    run = train(tiny(env=TOLLS, metrics="won", final_evaluation=evaluation), tmp_path).runs.iloc[0]
    assert run["evaluation.won"] == 0 < run["metrics.won"]


def test_a_loaded_sweep_knows_which_metrics_are_flags(tmp_path):
    sweep = train(tiny(env=TOLLS, env_config={"toll": 0.1}, metrics=["won", "cost"]), tmp_path)
    assert sweep.internal.spec.flags == {"won"}


def test_a_stored_sweep_goes_on_leaving_a_missing_flag_out():
    (run,) = prepare_as_stored(tiny(env=TOLLS, metrics="won")).runs
    active = ActiveRun(Job(run, Stop(steps=9)), RunRecord.of(run), SavedScores(100))
    result = IterationResult(9, [(0, 1)] * 2, {}, np.zeros(1), (), {"won": np.array([1, np.nan])})
    Bookkeeper({run.key: active}, None, 0).add({run.key: result}, 1)
    assert active.record.history["metrics.won"] == [1]


def test_episodes_without_a_number_are_left_out_and_that_is_said(tmp_path):
    run = train(tiny(env=TOLLS, metrics="prize"), tmp_path).runs.iloc[0]
    assert (run["metrics.prize"], "some episodes gave no 'prize'" in run["notes"][0]) == (7, True)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"metrics": ["costs"]}, "metrics: the env's info has no 'costs'; did you mean 'cost'"),
        (
            {"metrics": ["lives"]},
            r"no 'lives' under random play \(its keys: cost, early, prize, stage",
        ),
        ({"metrics": ["early"]}, "at an episode's last step.*early: max"),
        ({"search": {"objective": "metrics.prize"}}, "no 'prize' in 10 of 20 episodes.*default"),
        ({"metrics": ["won"], "env_config": {"wins_every": 10}}, "no 'won' in 18 of 20 episodes"),
        ({"metrics": ["stage"]}, "has 'text' under 'stage'; a metric should be one number"),
        ({"search": {"objective": "evaluation.lives"}}, "search.objective: .* no 'lives'"),
        ({"metrics": ["cost"], "search": {"objective": "cost"}}, "write metrics.cost"),
        ({"metrics": ["cost"], "env": "packtune/CartPole-v1"}, "TorchEnv has no info"),
        ({"metrics": ["cost"], "env": "CartPole-v1"}, "its keys: none"),
        ({"metrics": [{"cost": "total"}]}, "cost: .*sum"),
        ({"metrics": ["cost", {"cost": "sum"}]}, "only once"),
        ({"final_evaluation": {"episode": 3}}, "final_evaluation.episode: .*'episodes'"),
        ({"final_evaluation": {"env_config": {"tol": 3}}}, "final_evaluation.env_config.*tol"),
    ],
)
def test_a_mistake_is_named_before_anything_starts(keys, message):
    with pytest.raises(BadInput, match=message):
        prepare(tiny(env=TOLLS) | keys)


@pytest.mark.parametrize("on_gpu_path", ["", "1"])
def test_where_no_episode_ends_in_the_trial_a_run_fails_on_its_first(
    tmp_path, monkeypatch, on_gpu_path
):
    monkeypatch.setenv("PACKTUNE_GPU_PATH", on_gpu_path)
    monkeypatch.setattr("packtune.envs.inspection.metric_checks._STEPS", 2)
    run = train(tiny({"compile": "eager"}, env=TOLLS, metrics=["lives"]), tmp_path).runs.iloc[0]
    assert (run["status"], run["iterations"]) == ("failed", 1)
    assert "had no 'lives' in the run's first episodes" in run["error"]


@pytest.mark.parametrize("written", ["a", ["a", {"b": "sum"}], {"a": None, "b": {"default": 0}}])
def test_each_way_to_write_them_reads_back(written):
    spec = load_spec(tiny(metrics=written))
    assert spec.metrics[0] == Metric("a")
    assert load_spec(spec.written()).metrics == spec.metrics
