"""A time budget for the search, `extend`, and `start_from`."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import packtune
from packtune.cluster.upload import user_files
from packtune.engines.fused.stack import Stack
from packtune.search_spaces.reading.validation import load_spec
from packtune.store.runs.policies import StoredPolicy, read_exported_policy
from tests.helpers import fingerprints, learnt, render, tiny, tiny_replay, trainer_for
from tests.metric_envs import Tolls

pytestmark = pytest.mark.usefixtures("without_ray")
SAMPLED = {"lr": {"loguniform": [1e-4, 1e-1]}}
STOP = {"steps": 450, "window": 5}


@pytest.fixture
def clock(monkeypatch):
    """The search's clock gains a second with each iteration of a stack, and with nothing else."""
    clock, iterate = SimpleNamespace(now=0), Stack.iterate

    def ticking(stack):
        clock.now += 1
        return iterate(stack)

    monkeypatch.setattr(Stack, "iterate", ticking)
    for module in ("search_clock", "driver"):
        monkeypatch.setattr(
            f"packtune.sweeps.{module}.time", SimpleNamespace(monotonic=lambda: clock.now)
        )
    return clock


def timed(out, seconds, params=SAMPLED, **keys):
    search = {"method": "random", "batch": 2, "seconds": seconds} | keys.pop("search", {})
    return packtune.run(tiny(params, search=search, seeds=2, stop=STOP) | keys, out, cpus=1)


@pytest.mark.parametrize(
    "search", [{}, {"samples": 99}, {"method": "optuna", "halving": {"factor": 2}}]
)
@pytest.mark.long_except("search0")
def test_it_ends_in_time_with_a_ranking_and_more_time_goes_on_from_there(tmp_path, clock, search):
    first = timed(tmp_path / "a", 10, search=search)
    assert (clock.now, first.complete, packtune.check(first)[0].passed) == (10, True, True)
    assert first.configs["status"][0] == "finished"
    assert "paused" in set(first.configs["status"])
    assert b"The search's time ran out on" in render(first, "table")
    assert timed(tmp_path / "a", 10, search=search).runs.equals(first.runs)
    more = timed(tmp_path / "a", 18, search=search)
    assert (clock.now, len(more.configs) > len(first.configs)) == (18, True)
    assert learnt(more).equals(learnt(timed(tmp_path / "b", 18, search=search)))


def test_if_nothing_finishes_the_configs_are_compared_at_one_step_and_export(tmp_path, clock):
    sweep = timed(tmp_path / "out", 3, env="CartPole-v1")
    assert set(sweep.configs["status"]) == {"paused"}
    assert set(sweep.runs["compared_steps"]) == {sweep.runs["steps"].min()}
    assert sweep.configs["score"].is_monotonic_decreasing
    assert packtune.check(sweep)[0].passed
    assert b"before any config finished" in render(sweep, "table")
    assert packtune.export(tmp_path / "out", tmp_path / "best") == []


def test_a_grid_that_is_done_early_ends_and_a_population_goes_on(tmp_path, clock):
    grid = timed(
        tmp_path / "grid", 99, {"lr": {"grid": [0.1, 0.2, 0.3]}}, search={"method": "grid"}
    )
    assert (clock.now, set(grid.configs["status"]), len(grid.configs)) == (8, {"finished"}, 3)
    pbt = {"method": "pbt", "population": 3, "interval": 128, "batch": None}
    assert set(timed(tmp_path / "a", 2, search=pbt).configs["status"]) == {"paused"}
    assert learnt(timed(tmp_path / "a", 99, search=pbt)).equals(
        learnt(timed(tmp_path / "b", 99, search=pbt))
    )


def test_time_is_left_for_confirmation_and_reruns(tmp_path, clock):
    sweep = timed(tmp_path, 40, checks={"confirm_seeds": 2, "finalists": 2, "reruns": 1})
    assert 20 < clock.now <= 40
    assert [each.passed for each in packtune.check(sweep)] == [True, True]
    assert sweep.configs["confirmed_score"].count() == 2


GRID = tiny({"lr": {"grid": [1e-4, 1e-3, 1e-2]}}, seeds=2, stop=STOP)


def test_only_the_best_go_further_and_each_budget_is_ranked_by_itself(tmp_path):
    spec = GRID | {"checks": {"confirm_seeds": 1, "reruns": 1}, "final_evaluation": {"episodes": 2}}
    before = packtune.run(spec, tmp_path / "out")
    sweep = packtune.extend(tmp_path / "out", top=2, steps=900)
    configs, best = sweep.configs, set(before.configs["config_id"][:2])
    assert (set(configs["config_id"][:2]), list(configs["steps"] >= 900)) == (
        best,
        [True, True, False],
    )
    assert configs["extended_to"].fillna(0).tolist() == [900, 900, 0]
    assert configs[["confirmed_score", "evaluation.score"]].notna().all(axis=None)
    assert not configs["tied_with_best"][2]
    assert all(each.passed for each in packtune.check(sweep))
    assert b"Extended to 900 steps: 2 configs" in render(sweep, "table")
    pair = configs["config_id"][[0, 2]]
    assert packtune.probability_better(sweep, *pair) == packtune.probability_better(before, *pair)
    assert packtune.importances(sweep).equals(packtune.importances(before))
    longer = fingerprints(packtune.run(spec, tmp_path / "long", overrides=["stop.steps=900"]))
    assert len(longer.items() & fingerprints(sweep).items()) == 2 * 3

    for name in ("sweep.json", "sweep.backup.json"):
        assert packtune.run(spec, tmp_path / "out").configs.equals(configs)
        (tmp_path / "out" / name).unlink()
    (tmp_path / "out" / "sweep.json").unlink()
    assert packtune.run(spec, tmp_path / "out").configs.equals(configs)


def test_a_longer_budget_does_not_lose_to_a_shorter_one_that_scores_higher(tmp_path):
    spec = GRID | {"env": "tests.probe_envs:Ageing", "search": {"direction": "min"}}
    packtune.run(spec, tmp_path)
    configs = packtune.extend(tmp_path, top=1, steps=900).configs
    assert configs["steps"][0] >= 900
    assert configs["objective"][0] < configs["objective"][1]


def test_an_extension_that_was_stopped_ranks_as_before_and_resumes(tmp_path, monkeypatch):
    before, iterate = packtune.run(GRID, tmp_path), Stack.iterate

    def dying(stack):
        if stack.members[0].iterations == 6:
            raise SystemExit
        return iterate(stack)

    with monkeypatch.context() as patch:
        patch.setattr(Stack, "iterate", dying)
        patch.setattr("packtune.worker.training.RECORD_SECONDS", 0)
        with pytest.raises(SystemExit):
            packtune.extend(tmp_path, top=2, steps=1200)
    stopped = packtune.load(tmp_path)
    assert stopped.runs["iterations"].max() == 6
    assert stopped.configs["score"].equals(before.configs["score"])
    with pytest.raises(packtune.BadInput, match="no final ranking yet"):
        packtune.extend(tmp_path, top=1, steps=2000)
    assert list(packtune.extend(tmp_path, top=2, steps=1200).configs["steps"] >= 1200) == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("overrides", "top", "steps", "message"),
    [
        ([], 4, 900, "only 3 of the sweep's configs"),
        ([], 1, 450, "counts from the start of a run, and these have had 450"),
        ([], 0, 900, "whole numbers"),
        (["lr_schedule=linear"], 1, 900, "learning rate has reached 0"),
    ],
)
def test_an_extension_that_would_do_nothing_is_refused(tmp_path, overrides, top, steps, message):
    packtune.run(GRID | {"seeds": 1}, tmp_path, overrides=overrides)
    with pytest.raises(packtune.BadInput, match=message):
        packtune.extend(tmp_path, top=top, steps=steps)


@pytest.fixture
def best(tmp_path):
    net = {"fcnet_hiddens": [5], "fcnet_activation": "relu", "normalize_observations": True}
    packtune.run(tiny(net), tmp_path / "first")
    packtune.export(tmp_path / "first", tmp_path / "best", onnx=False)
    return tmp_path / "best"


def tuning(best, **params):
    spec = tiny({"lr": 1e-30} | params, start_from=str(best), checks={"reruns": 1})
    return spec | {
        "params": {n: v for n, v in spec["params"].items() if n != "fcnet_hiddens" or n in params}
    }


@pytest.mark.long
def test_fine_tuning_takes_the_policys_net_and_outlives_the_export(tmp_path, best):
    spec, start = tuning(best), read_exported_policy(best)
    sweep = packtune.run(spec, tmp_path / "out")
    (path,) = (tmp_path / "out").glob("policies/*")
    tuned = StoredPolicy.decoded(path.read_bytes())
    np.testing.assert_equal(tuned.weights["0.weight"], start.weights["0.weight"])
    assert tuned.params["fcnet_activation"] == "relu"
    assert all(each.passed for each in packtune.check(sweep))
    moved = shutil.move(best, tmp_path / "moved")
    assert (
        packtune.expand(tuning(moved / "policy.safetensors"))["config_id"][0]
        == sweep.configs["config_id"][0]
    )
    assert len(packtune.run(spec | {"seeds": 2}, tmp_path / "out").runs) == 4
    packtune.export(tmp_path / "out", best, onnx=False)
    assert packtune.expand(best / "spec.yaml")["config_id"][0] == sweep.configs["config_id"][0]
    packtune.run(tuning(moved, lr=0.1), tmp_path / "other")
    shutil.rmtree(best)
    packtune.export(tmp_path / "other", best, onnx=False)
    with pytest.raises(packtune.BadInput, match="the weights of start_from are part"):
        packtune.run(spec | {"seeds": 2}, tmp_path / "out")


def test_a_start_that_does_not_fit_is_refused_before_anything_starts(tmp_path, best):
    for spec, message in [
        (tuning(best, fcnet_activation="tanh"), "has fcnet_activation relu, and not tanh"),
        (
            tuning(best) | {"env": "Acrobot-v1"},
            "start_from: on Acrobot-v1, the policy does not fit",
        ),
        (tiny_replay("DQN", start_from=str(best)), "has algorithm PPO, and not DQN"),
        (tuning(tmp_path / "first"), "that is a sweep folder"),
        (tuning(tmp_path / "nowhere"), "holds no policy.safetensors"),
    ]:
        with pytest.raises(packtune.BadInput, match=message):
            packtune.run(spec, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_policy_beside_the_spec_is_uploaded_with_it(best):
    (best.parent / "spec.yaml").write_text("env: CartPole-v1\nstart_from: best\nstop: {steps: 1}")
    assert user_files(load_spec(best.parent / "spec.yaml"))[1] == [best / "policy.safetensors"]


def test_a_target_net_starts_from_the_policy_too():
    donor, heir = (trainer_for(tiny_replay("DQN", seeds=[seed])) for seed in (1, 2))
    heir.start_from_policy(heir.members[0].run.key, donor.policy(donor.members[0].run.key))
    assert heir.state["target"].equal(heir.state["weights"])


ENVS = ["CartPole-v1", "Acrobot-v1", "MountainCar-v0"]
SHORT = {"env_config": {"max_episode_steps": 20}}


def test_with_several_envs_a_whole_config_comes_first_and_no_result_is_no_pass(tmp_path, clock):
    checks = {"confirm_seeds": 1}
    sweep = timed(tmp_path / "a", 14, env=ENVS, checks=checks, **SHORT)
    assert sweep.configs["confirmed_score"].notna().tolist()[0]
    verdict = packtune.check(timed(tmp_path / "b", 6, env=ENVS, **SHORT))[0]
    assert (verdict.passed, "before any config had a result" in verdict.detail) == (False, True)


def test_a_search_whose_time_is_spent_takes_no_more_work_without_more_time(tmp_path, clock):
    timed(tmp_path, 5)
    with pytest.raises(packtune.BadInput, match=r"seeds: .*are spent, so raise those too"):
        timed(tmp_path, 5, seeds=3)
    assert timed(tmp_path, 15, seeds=3).configs["seeds"][0] == 3


def test_configs_that_are_not_evaluated_yet_rank_by_the_metric_in_training(tmp_path, clock):
    search = {"method": "grid", "objective": "evaluation.is_success"}
    params = {"lr": 0.02, "env_config.bonus": 0.9, "gamma": {"grid": [0.0, 0.99]}}
    spec = {
        "env": "tests.metric_envs:Door",
        "search": search,
        "stop": {"steps": 10**5, "window": 50},
    }
    configs = timed(tmp_path, 15, params, **spec).configs
    assert configs["metrics.is_success"][0] > configs["metrics.is_success"][1]
    assert configs["score"][0] < configs["score"][1]


def test_a_winner_that_breaks_in_its_extension_keeps_its_result_and_that_is_said(tmp_path):
    params = {"env_config.toll": {"grid": [1, 3]}, "env_config.lasts": 50}
    search = {"objective": "metrics.cost"}
    before = packtune.run(tiny(params, env=Tolls, stop=STOP, search=search), tmp_path / "out")
    sweep = packtune.extend(tmp_path / "out", top=1, steps=1500, spec={"env": Tolls})
    assert sorted(sweep.runs["status"]) == ["diverged", "finished"]
    assert list(sweep.configs["objective"]) == list(before.configs["objective"]) == [9, 3]
    assert b"1 run broke when extended" in render(sweep, "table")
    packtune.export(tmp_path / "out", tmp_path / "best", onnx=False)
    assert read_exported_policy(tmp_path / "best").fingerprint in set(before.runs["fingerprint"])


def test_an_extended_sweep_takes_no_other_budget_than_steps(tmp_path):
    packtune.run(tiny(), tmp_path)
    packtune.extend(tmp_path, top=1, steps=600)
    with pytest.raises(packtune.BadInput, match="give the budget in steps"):
        packtune.run(tiny(stop={"iterations": 12}), tmp_path)
