"""`search.seconds` under `method: auto`, on two made-up cores with a made-up clock."""

import pytest

from packtune.analysis.sweep import load
from packtune.sweeps import search_clock
from packtune.sweeps.timetable import Timetable
from tests.sweeps.made_up_search import begin, finish, near, play, searching

KEYS = {"checks": {"confirm_seeds": 4, "finalists": 1}, "packing": {"max_stack": 1}}


def timed(spec, out, monkeypatch, seconds_of=lambda job: 10, launches=None):
    """Each trial has one run. -> when the sweep ended, the jobs that ended, and the launches."""
    now, launches = [0.0], [*(launches or []), {}]
    monkeypatch.setattr(search_clock.time, "monotonic", lambda: now[0])
    stages, folder, ledger = begin(spec, out, lambda *given: Timetable(*given, launches, 0))
    waiting, running, done = [], [], []

    def ask():
        while jobs := stages.next_jobs({j.run.key for j in waiting + [r[2] for r in running]}):
            waiting.extend(jobs)

    ask()
    while waiting or running or stages.is_out_of_time():
        if stages.is_out_of_time():
            for _, _, job in running:
                ledger.settle(job.run, iterations=0)
            waiting.clear(), running.clear(), stages.pause_search()
        elif waiting and len(running) < 2:
            if not stages.is_too_late([job := waiting.pop(0)], len(running) + 1):
                running.append((now[0] + seconds_of(job), now[0], job))
        elif min(end for end, _, _ in running) > now[0] + 1:
            now[0] += 1
        else:
            running.sort(key=lambda each: each[0])
            now[0], started, job = running.pop(0)
            finish(job, near(1e-3), folder, ledger)
            ledger.settle(job.run, started=started, ended=now[0])
            done.append(job)
        ask()
    return now[0], done, launches


@pytest.mark.parametrize("seconds", [100, 137, 300])
def test_it_ends_in_time_with_every_run_whole_and_little_time_unused(
    tmp_path, monkeypatch, seconds
):
    spec = searching(seconds=seconds, prune=False, **KEYS)
    ended, jobs, _ = timed(spec, tmp_path, monkeypatch)
    assert seconds - 15 <= ended <= seconds
    assert len(jobs) * 10 >= 2 * ended - 10, "no core has idled"
    sweep = load(tmp_path)
    assert (sweep.runs["status"] == "finished").all()
    assert sweep.runs["held_out"].sum() == 8


def test_the_time_only_decides_where_the_sequence_ends(tmp_path, monkeypatch):
    def searched(jobs):
        return [job.run.key for job in jobs if job.run.seed < 10**6]

    whole = searched(play(searching(samples=60, **KEYS), tmp_path / "whole")[1])
    spec = searching(seconds=120, **KEYS)
    _, first, launches = timed(spec, tmp_path / "timed", monkeypatch)
    assert not timed(spec, tmp_path / "timed", monkeypatch, launches=launches)[1]
    spec["search"]["seconds"] = 240
    _, more, _ = timed(spec, tmp_path / "timed", monkeypatch, launches=launches)
    assert 10 < len(searched(first)) < len(both := searched(first + more))
    assert set(both) == set(whole[: len(both)])


def test_trials_that_turn_out_far_too_slow_are_stopped(tmp_path, monkeypatch):
    spec, calls = searching(seconds=200, prune=False, **KEYS), []

    def stalls_once(job):
        calls.append(job)
        return 1000 if len(calls) == 12 else 10

    ended, jobs, _ = timed(spec, tmp_path, monkeypatch, stalls_once)
    assert calls[11] not in jobs
    assert ended < 235
    assert load(tmp_path).best["confirmed_seeds"] == 4
