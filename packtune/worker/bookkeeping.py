"""Enters each iteration in the runs' records, and finds the runs that have ended."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtune.engines.trainer import IterationResult, Outcome, Restart, RunEnd, RunFailure
from packtune.envs.inspection.metric_checks import never_given
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import Scoreboard, has_stopped
from packtune.worker.jobs import Job

Outcomes = Mapping[str, Outcome]
SaveVideo = Callable[[RunRecord, Sequence[np.ndarray]], None]
Ended = dict[str, RunFailure | None]
"""By key. A run with None has not failed: it has reached its stop, or the step where it pauses."""
_EPISODES_FOR_A_METRIC = 20


@dataclass
class ActiveRun:
    """A job that the trial is training, with its results so far."""

    job: Job
    record: RunRecord
    scoreboard: Scoreboard

    @property
    def should_stop(self) -> bool:
        return has_stopped(self.job.stop, self.record) or self.job.pauses(self.record)

    @property
    def seconds_left(self) -> float:
        """The longest that it may still train, at its speed so far."""
        record, stop = self.record, self.job.stop
        iterations = self.job.pause_after or stop.iterations
        budgets = (self.job.pause_at or stop.steps, iterations, stop.seconds)
        used = (record.steps, record.iterations, record.seconds)
        pairs = zip(budgets, used, strict=True)
        ratios_left = (budget / spent - 1 for budget, spent in pairs if budget and spent)
        return record.seconds * min(ratios_left, default=0)

    def add_iteration(self, result: IterationResult, seconds: float) -> None:
        record, seconds = self.record, seconds if result.seconds is None else result.seconds
        steps = record.steps + result.steps
        row = {
            "iteration": record.iterations + 1,
            "steps": steps,
            "seconds": record.seconds + seconds,
            "iteration_seconds": seconds,
        }
        row |= self.scoreboard.add(result.episodes, result.weights, steps)
        row |= self.add_metrics(result.metrics, steps)
        record.append(row | dict(result.statistics))

    def restart(self, restart: Restart) -> None:
        record = self.record
        record.set_history({})
        self.scoreboard = Scoreboard(self.job.stop.window, holds_reports=True)
        record.ended_early = False
        record.resumed = "inexactly" if restart.has_resumed else None
        record.code = record.code if restart.has_resumed else {}
        for name, version in restart.code.items():
            record.code[name] = list(dict.fromkeys([version, *record.code.get(name, ())]))
        record.add_notes(*filter(None, [restart.note]))

    def end(self, end: RunEnd) -> None:
        record = self.record
        record.ended_under = self.job.step_budget or self.job.stop.steps or 0
        record.ended_early = end.is_early
        for column, mean in self.add_metrics(end.metrics, record.steps).items():
            record.history.setdefault(column, [None] * record.iterations)[-1] = mean

    def add_metrics(self, values: Mapping[str, np.ndarray], steps: int) -> dict[str, Any]:
        """Enter an iteration's episodes. Returns columns of history."""
        may_be_flags = [each.name for each in self.job.run.env.metrics if each.may_be_flag]
        columns = self.scoreboard.add_metrics(values, steps, may_be_flags)
        for name in (name for name in self.scoreboard.given if name not in self.scoreboard.flags):
            if not np.isfinite([*values[name], *self.scoreboard.metrics[name]]).all():
                self.record.add_notes(
                    f"some episodes gave no '{name}', and are left out of its mean; to count them, "
                    "give the metric a default"
                )
        return columns

    @property
    def missing_metric(self) -> RunFailure | None:
        """A failure if none of the run's first episodes has given one of its metrics."""
        board = self.scoreboard
        for name, values in board.metrics.items():
            if name not in board.given and len(values) >= min(
                _EPISODES_FOR_A_METRIC, board.capacity
            ):
                return RunFailure("failed", never_given(name, "in the run's first episodes"))
        return None


class Bookkeeper:
    """Takes one run at a time. `gpus` is the sum of the trial's shares."""

    def __init__(self, runs: Mapping[str, ActiveRun], gpus: float, save_video: SaveVideo) -> None:
        self._runs, self._gpus, self._save_video = dict(runs), gpus, save_video

    def add(self, outcomes: Outcomes, seconds: float) -> Ended:
        """Enter an iteration. The records of the runs that it ends are then up to date."""
        ended: Ended = {}
        for key, outcome in outcomes.items():
            active = self._runs[key]
            self._charge([active], seconds / len(outcomes))
            if failure := failure_of(outcome):
                ended[key] = failure
            elif isinstance(outcome, Restart):
                active.restart(outcome)
            elif isinstance(outcome, RunEnd):
                active.end(outcome)
                ended[key] = None
            elif isinstance(outcome, IterationResult):
                active.add_iteration(outcome, seconds)
                if outcome.frames:
                    self._save_video(active.record, outcome.frames)
                if (missing := active.missing_metric) or active.should_stop:
                    ended[key] = missing or outcome.lack
        return ended

    def catch_up(self) -> None:
        """Bring every record and scoreboard up to date. Call this before reading any."""

    def _charge(self, runs: Iterable[ActiveRun], seconds: float) -> None:
        for active in runs:
            active.record.trial_seconds += seconds
            active.record.gpu_seconds += self._gpus * seconds


def is_loss(column: str) -> bool:
    return column.endswith("_loss")


def failure_of(outcome: Outcome) -> RunFailure | None:
    if not isinstance(outcome, IterationResult):
        return outcome if isinstance(outcome, RunFailure) else None
    if not all(math.isfinite(each) for name, each in outcome.statistics.items() if is_loss(name)):
        return RunFailure("diverged", "the loss is not finite")
    if not np.isfinite(outcome.weights).all():
        return RunFailure("diverged", "the weights are not finite")
    return None
