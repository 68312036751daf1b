"""How long a sweep waits for an autoscaler, given its reports, and what it asks for."""

from types import SimpleNamespace

import pytest

from packtune.cluster import autoscaler
from packtune.ray_compat import AutoscalerReport
from packtune.resources.bundles import ONE
from packtune.resources.machines.nodes import Node
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.scheduling.autoscaling import MOST_RUNS, runs_to_make_room_for, wanted_trials
from tests.helpers import tiny


def wait(monkeypatch, report_at, met_at=10_000, usable_at=10_000):
    """Wait on a simulated clock. Returns the seconds waited, and what was said."""
    clock, said = SimpleNamespace(now=0.0), []
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(autoscaler, "time", clock)
    monkeypatch.setattr(autoscaler, "autoscaler_report", lambda: report_at(clock.now))
    autoscaler.wait_for_answer(
        lambda: clock.now >= met_at, lambda: clock.now >= usable_at, lambda: 1, said.append
    )
    return clock.now, said


def test_an_autoscaler_that_launches_nothing_is_given_four_rounds(monkeypatch):
    assert wait(monkeypatch, lambda now: AutoscalerReport(now // 5, True, 0)) == (20, [])


def test_a_silent_autoscaler_is_given_a_minute(monkeypatch):
    seconds, said = wait(monkeypatch, lambda now: AutoscalerReport(0, True, 0))
    assert (int(seconds), said) == (60, ["warning: no autoscaler has answered for 60 s"])


def test_a_slow_first_node_is_waited_for_and_a_failure_is_told_once(monkeypatch):
    seconds, said = wait(monkeypatch, lambda now: AutoscalerReport(now // 5, True, 2, True), 900)
    assert seconds == 900
    assert said[0].endswith("nodes on their way: 2")
    assert ["failed to start a node" in line for line in said] == [False, True]


def test_nodes_that_never_come_do_not_hold_up_a_sweep_that_can_start(monkeypatch):
    seconds, _ = wait(monkeypatch, lambda now: AutoscalerReport(now // 5, True, 1), usable_at=100)
    assert int(seconds) == 220


@pytest.mark.parametrize(
    ("packing", "count"), [({}, 8), ({"max_gpus": 1}, 2), ({"max_trials": 3}, 3)]
)
def test_the_demand_is_a_trial_a_run_within_the_sweeps_caps(packing, count):
    prepared = prepare(tiny({"num_gpus": 0.5}, seeds=8, packing=packing))
    trials = wanted_trials(prepared.runs, prepared.spec.packing, [Node("head", 0)], 64)
    assert [bundle.gpus for (bundle,) in trials] == [ONE // 2] * count


def test_finished_runs_ask_for_no_more_than_one_trial_of_their_shape():
    runs = prepare(tiny({"num_epochs": {"grid": [1, 2]}}, seeds=200)).runs
    keys = [run.key for run in runs]
    assert len(runs_to_make_room_for(runs, set(), None)) == MOST_RUNS
    assert len(runs_to_make_room_for(runs, set(), 5)) == 5
    assert len(runs_to_make_room_for(runs, set(keys), None)) == 2
    resumed = {run.key for run in runs_to_make_room_for(runs, set(keys[3:]), None)}
    assert (len(resumed), resumed >= set(keys[:3])) == (4, True)
