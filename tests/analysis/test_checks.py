import math
from dataclasses import replace

import pytest

import analysis
from packtune.store.files.locking import locked
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from tests.helpers import render, scripted, scripted_record, tiny

RATES = {"lr": {"grid": [0.1, 0.2]}}


def verdict(sweep, name):
    return next(each for each in analysis.check(sweep) if each.check == name)


def curves(good, poor):
    return lambda run: good if run.params.lr == 0.1 else poor


@pytest.mark.parametrize(
    ("reward", "good", "outcome"),
    [
        (5, [1, 2, 5], "pass"),
        (5.1, [1, 2, 5], "fail"),
        (5, [9], "pass"),  # it ended with 60 episodes, so it had no room for the whole window
        (5, [1, 9, 4], "fail"),
        (-1e9, [None, None], "pass"),  # the other config wins
        ({"target": 5, "within_steps": 2000}, [1, 9, 4], "pass"),
        ({"target": 5, "within_steps": 2000}, [9, 1, 9], "fail"),
        ({"target": 5, "configs": "all"}, [9, 9], "fail"),
        ({"target": 2, "configs": "all"}, [9, 9], "pass"),
        ({"target": 2, "configs": "all"}, "diverged", "fail"),
    ],
)
def test_the_reward_check(tmp_path, reward, good, outcome):
    spec = tiny(RATES, seeds=3, checks={"reward": reward}, stop={"iterations": 3, "window": 100})
    sweep = scripted(tmp_path, spec, curves(good, [2, 2]))
    assert verdict(sweep, "reward").outcome == outcome


@pytest.mark.parametrize("broken", ["diverged", "failed", [math.nan, math.nan]])
def test_nan_never_wins_and_never_meets_a_target(tmp_path, broken):
    spec = tiny(RATES, checks={"reward": -1e300})
    sweep = scripted(tmp_path / "one", spec, curves(broken, [-5, -5]))
    assert list(sweep.configs["lr"]) == [0.2, 0.1]
    assert math.isnan(sweep.configs["score"][1])
    assert verdict(scripted(tmp_path / "all", spec, lambda run: broken), "reward").outcome == "fail"


@pytest.mark.parametrize(
    ("poor", "complete", "outcome"),
    [
        ("diverged", True, "pass"),
        ("skipped", True, "pass"),
        ("failed", True, "fail"),
        ([1], False, "fail"),
    ],
)
def test_the_runs_verdict(tmp_path, poor, complete, outcome):
    sweep = scripted(tmp_path, tiny(RATES), curves([1], poor), complete)
    assert verdict(sweep, "runs").outcome == outcome


@pytest.mark.parametrize("poor", ["diverged", "skipped"])
def test_a_sweep_in_which_no_run_finished_fails(tmp_path, poor):
    found = verdict(scripted(tmp_path, tiny(RATES), curves("diverged", poor)), "runs")
    assert (found.outcome, found.detail.split("; ")[1][:15]) == ("fail", "no run finished")


def leave_one_running(out, spec):
    record = scripted_record(prepare(spec).runs[0], [1])
    Folder(out).write_record(replace(record, status="running"))
    return record


def test_a_run_that_is_left_running_never_passes(tmp_path):
    scripted(tmp_path, tiny(RATES), lambda run: [1])
    record, sweep = leave_one_running(tmp_path, tiny(RATES)), analysis.load(tmp_path)
    assert (verdict(sweep, "runs").outcome, sweep.complete) == ("fail", False)
    assert f"runs/{record.key}.json" in verdict(sweep, "runs").detail


@pytest.mark.parametrize(("poor", "outcome"), [([1], "running"), ("failed", "fail")])
def test_only_a_sweep_with_a_live_driver_is_running(tmp_path, poor, outcome):
    spec = tiny(RATES, checks={"reward": 100, "reruns": 1})
    scripted(tmp_path, spec, curves([1], poor), complete=False)
    leave_one_running(tmp_path, spec)
    with locked(Folder(tmp_path)):
        live = analysis.load(tmp_path)
    verdicts = analysis.check(live)
    assert [each.outcome for each in verdicts] == [outcome, "running", "running"]
    assert not any(each.passed for each in verdicts)
    assert (b"FAIL" in render(live, "table")) == (outcome == "fail")
    dead = verdict(analysis.load(tmp_path), "runs")
    assert (dead.outcome, "interrupted" in dead.detail) == ("fail", True)


def with_rerun(tmp_path, change, **keys):
    spec = tiny(checks={"reruns": 1}) | keys
    scripted(tmp_path, spec, lambda run: [1, 2, 3])
    run = prepare(spec).runs[0]
    records = [scripted_record(replace(run, rerun=number), [1, 2, 3]) for number in (0, 1)]
    for record in records:
        record.conditions = {"torch": "2.13.0"}
        record.history |= {name: ["a", "b", "c"] for name in ("weights_hash", "lengths_hash")}
        record.history |= {"kl": [0.1, None, 0.3], "learn_seconds": [record.rerun] * 3}
    change(*records)
    for record in records:
        Folder(tmp_path).write_record(record)
    return verdict(analysis.load(tmp_path), "reruns")


def test_equal_reruns_pass_whatever_their_timings(tmp_path):
    found = with_rerun(tmp_path, lambda *_: None)
    assert (found.outcome, found.detail[:12]) == ("pass", "1 of 1 rerun")


@pytest.mark.parametrize(
    ("column", "value", "named"),
    [
        ("weights_hash", "x", "iteration 2, in weights"),
        ("lengths_hash", "x", "iteration 2, in episode lengths"),
        ("kl", 0.2, "iteration 2, in kl (nan against 0.2)"),
    ],
)
def test_a_mismatch_names_the_first_difference_and_the_versions(tmp_path, column, value, named):
    def change(original, rerun):
        rerun.history[column][1], rerun.history["weights_hash"][2] = value, "later"
        rerun.conditions = {"torch": "2.11.0"}

    found = with_rerun(tmp_path, change)
    assert found.outcome == "fail"
    assert f"{named}; they also differ in torch 2.13.0 against 2.11.0" in found.detail


@pytest.mark.parametrize(
    ("change", "keys", "reason"),
    [
        (lambda _, rerun: setattr(rerun, "process", "process 0"), {}, "the original's process"),
        (lambda _, rerun: setattr(rerun, "status", "running"), {}, "not rerun yet"),
        (
            lambda _, rerun: rerun.set_history({n: v[:2] for n, v in rerun.history.items()}),
            {},
            "extended",
        ),
        (lambda first, _: setattr(first, "resumed", "inexactly"), {}, "resumed inexactly"),
        (lambda *_: None, {"algorithm": "APPO", "params": {}}, "APPO is asynchronous"),
    ],
)
def test_not_compared_is_no_pass(tmp_path, change, keys, reason):
    found = with_rerun(tmp_path, change, **keys)
    assert (found.outcome, found.passed) == ("not compared", False)
    assert reason in found.detail
