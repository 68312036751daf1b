"""Sweeps over a list of envs or several algorithms, and their statistics."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import packtune
from packtune.analysis import statistics
from packtune.analysis.uncertainty import Estimates
from packtune.search_spaces.reading.validation import load_spec
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import DATA, fingerprints, render, scripted, tiny, tiny_replay

ENVS = ["CartPole-v1", "Acrobot-v1"]
RATES = {"lr": {"grid": [0.1, 0.2, 0.3]}}
# The first is far ahead where returns are large, and the second a little ahead on both.
SCORES = {0.1: (500, -10), 0.2: (450, -2), 0.3: (100, -1)}


def ranked(out, **keys):
    spec = tiny(RATES, env=ENVS, seeds=3) | keys
    return scripted(out, spec, lambda run: [SCORES[run.params.lr][ENVS.index(run.env.reference)]])


def test_each_env_counts_alike_whatever_the_size_of_its_returns(tmp_path):
    sweep = ranked(tmp_path)
    assert sweep.configs["lr"][0] == 0.2
    assert sweep.configs["objective"][0] == pytest.approx(np.log(451 / 3) / 2)
    assert sweep.configs.loc[0, ["envs.CartPole-v1", "envs.Acrobot-v1", "seeds"]].tolist() == [
        450,
        -2,
        3,
    ]
    report = json.loads(render(sweep, "json"))
    assert "the same ratio counts alike on each" in " ".join(report["remarks"])
    each_env = report["tables"]["Each env: score (95% interval)"]
    assert each_env[1][:2] == ["CartPole-v1", "450 (no spread)"]
    assert packtune.probability_better(sweep, *sweep.configs["config_id"][:2]) == 0.5


def test_given_ranges_are_used_and_named(tmp_path):
    sweep = ranked(tmp_path, score_ranges={"CartPole-v1": [0, 500], "Acrobot-v1": [-500, 0]})
    assert (sweep.configs["lr"][0], sweep.configs["score"][0]) == (0.1, pytest.approx(0.99))
    assert b"between the low and high of score_ranges" in render(sweep, "table")


def test_where_lower_is_better_the_low_end_counts_as_one(tmp_path):
    ranges = {"CartPole-v1": [0, 500], "Acrobot-v1": [-500, 0]}
    configs = ranked(tmp_path, score_ranges=ranges, search={"direction": "min"}).configs
    assert (configs["lr"][0], configs["objective"][0]) == (0.3, pytest.approx((0.8 + 0.002) / 2))


def test_the_reward_check_needs_the_target_on_every_env(tmp_path):
    verdict = packtune.check(
        ranked(tmp_path, checks={"reward": 0}, stop={"steps": 9, "window": 1})
    )[1]
    assert (verdict.passed, "scores -2 over 3 seeds on Acrobot-v1" in verdict.detail) == (
        False,
        True,
    )


def test_the_statistics_are_rliables_on_the_same_data():
    """benchmarks/against_rliable.py wrote the file. Its intervals rest on 50,000 resamples."""
    theirs = json.loads((DATA / "rliable.json").read_text())
    first, second = (list(np.transpose(theirs[name])) for name in ("first", "second"))
    assert statistics.iqm(np.ravel(first)) == pytest.approx(theirs["iqm"])
    assert statistics.probability_of_improvement(first, second) == pytest.approx(
        theirs["improvement"]
    )
    profile = statistics.performance_profile(first, np.array(theirs["thresholds"]))
    assert profile == pytest.approx(theirs["profile"])
    # With 7 seeds on each of 5 envs a bootstrap is nearly right, and ours are a little wider.
    for ours, name in [
        (Estimates.of([first]).intervals()[0], "iqm_interval"),
        (statistics.improvement_interval(first, second), "improvement_interval"),
    ]:
        assert ours == pytest.approx(theirs[name], abs=0.02)
        assert np.ptp(ours) > np.ptp(theirs[name])
    pooled = Estimates.of([[np.ravel(first)]]).intervals()[0]
    assert pooled != pytest.approx(theirs["iqm_interval"], abs=0.02)


@given(st.lists(st.floats(-9, 9), min_size=2, max_size=4), st.integers(3, 5))
def test_differences_between_envs_do_not_widen_an_interval(levels, seeds):
    strata = [np.full(seeds, level) for level in levels]
    middle = float(statistics.iqm(np.ravel(strata)))
    assert Estimates.of([strata]).intervals()[0] == pytest.approx([middle] * 2, abs=1e-9)


BOTH = {
    "env": ENVS,
    "algorithm": {"grid": ["PPO", "DQN"]},
    "params": {
        "fcnet_hiddens": [8],
        "lr": {"grid": [0.01, 0.02]},
        "DQN.lr": 0.003,
        "clip_param": {"grid": [0.1, 0.2], "when": {"algorithm": "PPO"}},
        "num_epochs": 1,
        "PPO.train_batch_size": 128,
        "steps_per_iteration": 64,
    },
    "env_config": {"max_episode_steps": 20},
    "stop": {"steps": 128, "window": 2},
}


def test_each_algorithm_takes_its_own_parameters_and_keeps_the_id_that_it_has_alone():
    configs = packtune.expand(BOTH | {"env": ENVS[:1]})
    assert configs.groupby("algorithm")["lr"].agg(sorted).to_dict() == {
        "DQN": [0.003],
        "PPO": [0.01, 0.01, 0.02, 0.02],
    }
    alone = packtune.expand(
        BOTH
        | {
            "env": ENVS[0],
            "algorithm": "DQN",
            "params": {"fcnet_hiddens": [8], "lr": 0.003, "steps_per_iteration": 64},
        }
    )
    assert alone["config_id"][0] == configs["config_id"][4]
    assert len(packtune.expand(BOTH | {"exclude": [{"algorithm": "PPO", "lr": 0.01}]})) == 3
    assert list(packtune.expand(BOTH, overrides=["DQN.lr=0.5"])["lr"])[-1] == 0.5
    spec = load_spec(BOTH)
    assert load_spec(spec.written()) == spec


@pytest.mark.usefixtures("without_ray")
@pytest.mark.slow
@pytest.mark.long
def test_one_sweep_compares_two_algorithms_over_envs_and_exports_its_winner(tmp_path):
    sweep = packtune.run(BOTH | {"checks": {"reruns": 1}}, tmp_path / "out")
    assert all(each.passed for each in packtune.check(sweep))
    assert sweep.runs.query("rerun == 0").groupby(["algorithm", "env"]).size().tolist() == [
        1,
        1,
        4,
        4,
    ]
    report = render(sweep, "table").decode()
    assert all(
        each in report for each in ["PPO and DQN on", "Each env: eval", "each algorithm", ", DQN"]
    )
    assert render(sweep, "svg").count(b"Acrobot-v1") == 1
    for config_id in sweep.configs.drop_duplicates("algorithm")["config_id"]:
        packtune.export(
            tmp_path / "out", tmp_path / config_id, config_id=config_id, env=ENVS[1], onnx=False
        )
        again = packtune.run(tmp_path / config_id / "spec.yaml", tmp_path / f"{config_id} again")
        assert fingerprints(again).items() < fingerprints(sweep).items()
        weights = packtune.store.runs.policies.read_exported_policy(tmp_path / config_id).weights
        assert weights["0.weight"].shape == (8, 6)


@pytest.mark.usefixtures("without_ray")
@pytest.mark.slow
@pytest.mark.long
def test_optuna_chooses_the_algorithm_and_compares_batches_on_one_scale(tmp_path, monkeypatch):
    from packtune.sweeps.searches import studies

    told, suggest = [], studies.suggest
    monkeypatch.setattr(studies, "suggest", lambda *given: told.append(given[3]) or suggest(*given))
    params = BOTH["params"] | {
        "lr": {"loguniform": [1e-3, 0.1]},
        "clip_param": 0.2,
        "DQN.lr": {"uniform": [0.1, 0.2]},
    }
    search = {"method": "optuna", "samples": 6, "batch": 2}
    spec = BOTH | {"algorithm": {"choice": ["PPO", "DQN"]}, "params": params, "search": search}
    configs = packtune.run(spec, tmp_path / "six").configs
    assert set(configs["algorithm"]) == {"PPO", "DQN"}
    last, four = (
        told[-1],
        packtune.run(spec, tmp_path / "four", overrides=["search.samples=4"]).configs,
    )
    assert {each.config_id: each.value for each in last} == pytest.approx(
        dict(four[["config_id", "objective"]].to_numpy())
    )


def test_a_preset_adapts_to_each_env_and_the_order_of_envs_changes_no_id():
    spec = tiny({"log_std_init": -1}, env=["CartPole-v1", "Pendulum-v1"], preset="fast")
    (config,) = prepare(spec).configs
    assert [run.params.free_log_std for run in config.runs([1])] == [False, True]
    other = prepare(spec | {"env": spec["env"][::-1]})
    assert {run.run_id for run in other.runs} == {run.run_id for run in config.runs([1])}


def test_a_config_that_one_env_cannot_take_is_skipped_on_all():
    configs = packtune.expand(BOTH | {"env": ["CartPole-v1", "Pendulum-v1"]})
    assert configs["skipped"].notna().tolist() == [False] * 4 + [True]
    assert configs["skipped"][4].startswith("on Pendulum-v1, ")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"env": ["CartPole-v1", "Acrobt-v1"]}, r"env\[1\]: unknown env"),
        ({"env": ["CartPole-v1"] * 2}, "only once"),
        ({"env": []}, "env: "),
        ({"env": {"grid": ENVS}}, "list them"),
        ({"algorithm": ["PPO", "DQN"]}, "write {grid"),
        ({"algorithm": {"grid": ["PPO", "DQM"]}}, r"algorithm.grid\[1\]: .*DQN"),
        ({"algorithm": {"choice": ["PPO", "DQN"]}}, "sampled parameters need a budget"),
        ({"params": {"alpha_lr": 1}}, "PPO and DQN have no such parameter"),
        ({"params": {"DQN.clip_param": 1}}, "DQN has no such parameter"),
        ({"params": {"clip_param": {"value": 1, "when": {"algorithm": "DQN"}}}}, "DQN has no such"),
        ({"score_ranges": {"CartPole-v1": [0, 500]}}, "has no range for Acrobot-v1"),
        ({"score_ranges": {"CartPole-v1": [5, 0]}}, "lower number first"),
        (
            {"score_ranges": dict.fromkeys(ENVS, (0, 5)), "stop": {"steps": 9, "reward": 1}},
            "name the objective",
        ),
        ({"start_from": "~nobody-at-all/best"}, "holds no policy"),
        ({"env": ENVS[0], "score_ranges": {"CartPole-v1": [0, 5]}}, "is for a list of envs"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(packtune.BadInput, match=message):
        prepare(BOTH | keys)


def test_an_entry_for_an_algorithm_that_the_sweep_lacks_draws_a_warning():
    (warning,) = prepare(tiny_replay("DQN", {"PPO.lr": 0.1})).warnings
    assert "params.PPO.lr: has no effect" in warning


def test_iterations_of_unequal_size_are_refused():
    with pytest.raises(packtune.BadInput, match=r"128 to 256 steps.*stop: \{steps: 256\}"):
        packtune.plan(BOTH | {"env": ENVS[0], "stop": {"iterations": 2}})
