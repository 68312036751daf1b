"""Enters each iteration in the runs' records, and finds the runs that have ended."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtune.engines.table import IterationTable
from packtune.engines.trainer import (
    Evaluated,
    IterationResult,
    Outcome,
    Restart,
    RunEnd,
    RunFailure,
)
from packtune.envs.inspection.metric_checks import never_given
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE, METRICS_PREFIX
from packtune.store.runs.fingerprints import HASHES, Sha256, SplitMix, hexadecimal
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores, Scoreboard
from packtune.store.runs.scores import (
    PROGRESS_COLUMNS,
    Progress,
    as_array,
    has_stopped,
    meets_stop,
)
from packtune.worker.jobs import Job
from packtune.worker.saving import RunSaver

Ended = dict[str, RunFailure | None]
"""The runs that end, by key. One with None has not failed: it stopped, paused or was pruned."""


@dataclass
class ActiveRun:
    """A job that the trial is training, with its results so far."""

    job: Job
    record: RunRecord
    scores: SavedScores
    pruned_at: int = 0
    """The steps of the job's cutoff that it has missed, if any."""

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

    def restart(self, restart: Restart) -> None:
        """Empty the history of a user's own trainer, which is about to report from the start."""
        record = self.record
        record.set_history({})
        self.scores = SavedScores(self.job.stop.window, holds_reports=True)
        record.ended_early = False
        record.resumed = "inexactly" if restart.has_resumed else None
        record.code = record.code if restart.has_resumed else {}
        for name, version in restart.code.items():
            record.code[name] = list(dict.fromkeys([version, *record.code.get(name, ())]))
        record.add_notes(*filter(None, [restart.note]))

    def end(self, end: RunEnd) -> None:
        """Note that a user's own trainer has ended. Its last metrics join its last iteration."""
        record, board = self.record, Scoreboard([self.scores], Sha256())
        record.ended_under = self.job.step_budget or self.job.stop.steps or 0
        record.ended_early = end.is_early
        columns = _add_metrics(board, {0: self}, end.metrics, None, np.array([record.steps]))
        for name, means in columns.items():
            record.history.setdefault(name, [None] * record.iterations)[-1] = _or_none(means.item())
        self.scores = board.saved(0)
        record.flags = list(self.scores.flags)

    def add_evaluation(self, result: Evaluated, settings_id: str) -> None:
        record = self.record
        values = {EVALUATION_SCORE: float(result.score)} | {
            m.evaluation_column: self.scores.evaluated(
                m.name, result.metrics[m.name], m.may_be_flag
            )
            for m in self.job.run.env.metrics
        }
        entry = {"steps": record.steps, "fingerprint": record.fingerprint, "settings": settings_id}
        stored = {name: _or_none(value) for name, value in values.items()}
        record.evaluations = [*record.evaluations, entry | {"values": stored}]


class Bookkeeper:
    """Scores each iteration of a trial's runs and applies their stops, for all runs at once.

    Iterations wait in arrays until a run ends or `catch_up` is called, so an ordinary one touches
    no record. `gpus` is the sum of the trial's shares. `on_gpu` says that the trainer gives tables
    whose runs keep their rows; they then get the GPU's hashes.
    """

    def __init__(
        self, runs: Mapping[str, ActiveRun], saver: RunSaver, gpus: float, on_gpu: bool = False
    ) -> None:
        self._runs, self._saver, self._gpus, self._on_gpu = dict(runs), saver, gpus, on_gpu
        self._rows: Mapping[str, int] = {}
        self._waiting: list[tuple[dict[str, np.ndarray], Mapping[int, Mapping[str, float]]]] = []
        self._uncharged = 0.0

    def add(self, outcomes: Mapping[str, Outcome], seconds: float) -> Ended:
        """Enter what `Trainer.iterate` gave. The records of the runs that end are up to date."""
        ended: Ended = {}
        share = seconds / max(len(outcomes), 1)
        if isinstance(outcomes, IterationTable):
            return self._add_table(outcomes, seconds, share, outcomes.bounds) if outcomes else {}
        for key, outcome in outcomes.items():
            if isinstance(outcome, IterationResult):
                own_seconds = seconds if outcome.seconds is None else outcome.seconds
                ended |= self._add_table(_as_table(key, outcome), own_seconds, share, None)
                if key in ended and self._runs[key].should_stop:
                    ended[key] = ended[key] or outcome.failure_if_last
                continue
            self.catch_up()
            self._rows, active = {}, self._runs[key]
            self._charge(active, share)
            if isinstance(outcome, Restart):
                active.restart(outcome)
                self._saver.restart(active.record)
            elif isinstance(outcome, RunEnd):
                active.end(outcome)
                ended[key] = None
            else:
                ended[key] = outcome
        return ended

    def catch_up(self) -> None:
        """Bring each run's record and scores up to date. Call this before reading any."""
        if self._waiting:
            self._enter(list(self._by_row))
        self._waiting, self._uncharged = [], 0.0

    def _lay_out(self, table: IterationTable) -> None:
        """Make the arrays for a table's rows. A row that holds no run repeats one that does."""
        self.catch_up()
        self._rows = dict(table.rows)
        self._by_row = {row: self._runs[key] for key, row in table.rows.items()}
        filler = next(iter(self._by_row.values()))
        runs = [self._by_row.get(row, filler) for row in range(len(table.steps))]
        self._is_training = np.array([row in self._by_row for row in range(len(runs))])
        hashing = SplitMix() if self._on_gpu else Sha256()
        self._board = Scoreboard([each.scores for each in runs], hashing)
        self._used = {
            "iteration": np.array([each.record.iterations for each in runs]),
            "steps": np.array([each.record.steps for each in runs]),
            "seconds": np.array([each.record.seconds for each in runs]),
        }
        # The runs that end by the same rule are judged together. Most stacks have only one rule.
        rules: dict[object, tuple[Job, np.ndarray]] = {}
        for row, job in enumerate(each.job for each in runs):
            rule = job.stop, job.pause_at, job.pause_after, job.cutoffs
            rules.setdefault(rule, (job, np.zeros(len(runs), bool)))[1][row] = True
        self._rules = list(rules.values())

    def _add_table(
        self, table: IterationTable, seconds: float, share: float, metric_bounds: np.ndarray | None
    ) -> Ended:
        """Each run has aged by `seconds`, and is charged its `share` of the trial's time."""
        if not self._rows or (not self._on_gpu and table.rows != self._rows):
            self._lay_out(table)
        self._uncharged += share
        ended = self._finish(self._failures(table))
        if not self._by_row:
            return ended
        for row in filter(self._by_row.__contains__, table.frames):
            self._saver.video(self._by_row[row].record, table.frames[row])

        added = {"iteration": 1, "steps": table.steps, "seconds": seconds}
        self._used = {name: self._used[name] + added[name] for name in added}
        board, steps = self._board, self._used["steps"]
        columns = self._used | {"iteration_seconds": np.full(len(steps), seconds)}
        columns |= board.add(table.episodes, table.bounds, table.weights, steps)
        columns |= _add_metrics(board, self._by_row, table.metrics, metric_bounds, steps)
        columns |= {name: each.astype(float) for name, each in table.statistics.items()}
        self._waiting.append((columns, table.occasional))

        progress, is_due = Progress(*map(columns.get, PROGRESS_COLUMNS)), np.zeros(len(steps), bool)
        for job, has_its_rule in self._rules:
            is_due |= has_its_rule & (meets_stop(job.stop, progress) | job.pauses(progress))
            if job.cutoffs and (values := columns.get(job.cutoffs.column)) is not None:
                missed_at = job.cutoffs.missed_at(steps - table.steps, steps, values)
                for row in self._training_rows(has_its_rule & ~is_due & (missed_at > 0)):
                    is_due[row], self._by_row[row].pruned_at = True, int(missed_at[row])
        ending: dict[int, RunFailure | None] = dict.fromkeys(self._training_rows(is_due))
        for row, name in board.absent_metrics():
            if row in self._by_row and not ending.get(row):
                ending[row] = RunFailure("failed", never_given(name, "in the run's first episodes"))
        return ended | self._finish(ending)

    def _failures(self, table: IterationTable) -> dict[int, RunFailure]:
        """The rows that have failed or diverged in this iteration, which is then not entered."""
        has_bad_loss = np.zeros(len(table.steps), bool)
        for name in filter(_is_loss, table.statistics):
            has_bad_loss |= ~np.isfinite(table.statistics[name])
        for row, values in table.occasional.items():
            has_bad_loss[row] |= not all(math.isfinite(values[n]) for n in filter(_is_loss, values))
        has_bad_weights = ~np.isfinite(table.weights).all(axis=1)
        failures = {
            row: RunFailure("diverged", f"the {what} not finite")
            for what, rows in (("weights are", has_bad_weights), ("loss is", has_bad_loss))
            for row in self._training_rows(rows)
        }
        return failures | {r: each for r, each in table.failures.items() if r in self._by_row}

    def _training_rows(self, chosen: np.ndarray) -> list[int]:
        return (chosen & self._is_training).nonzero()[0].tolist()

    def _finish(self, ending: Mapping[int, RunFailure | None]) -> Ended:
        if rows := sorted(ending):
            self._enter(rows)
            self._is_training[rows] = False
        return {self._by_row.pop(row).record.key: ending[row] for row in rows}

    def _charge(self, active: ActiveRun, seconds: float) -> None:
        active.record.trial_seconds += seconds
        active.record.gpu_seconds += self._gpus * seconds

    def _enter(self, rows: Sequence[int]) -> None:
        """Add the waiting iterations to the records of these rows."""
        count, values = len(self._waiting), {}
        for name in dict.fromkeys(name for columns, _ in self._waiting for name in columns):
            # A user's own trainer may begin to report a metric at any time.
            blank = np.full(len(self._is_training), np.nan)
            stacked = np.stack([each.get(name, blank)[rows] for each, _ in self._waiting], axis=1)
            values[name] = _as_list(name, stacked.ravel())
        occasions = [(at, each) for at, (_, each) in enumerate(self._waiting) if each]
        for index, row in enumerate(rows):
            active = self._by_row[row]
            self._charge(active, self._uncharged)
            own = {name: each[index * count : (index + 1) * count] for name, each in values.items()}
            for at, occasional in occasions:
                for name, value in occasional.get(row, {}).items():
                    own.setdefault(name, [None] * count)[at] = value
            if own:
                active.record.extend(own)
                active.scores = self._board.saved(row)
                active.record.flags = list(active.scores.flags)


def _as_table(key: str, result: IterationResult) -> IterationTable:
    """The iteration of an engine that trains one run at a time, as a stack of one."""
    episodes = as_array(result.episodes)
    return IterationTable(
        rows={key: 0},
        steps=np.array([result.steps]),
        episodes=episodes,
        bounds=np.array([0, len(episodes)]),
        statistics={},
        weights=result.weights.reshape(1, -1),
        occasional={0: result.statistics},
        frames={0: result.frames} if result.frames else {},
        failures={},
        metrics=result.metrics,
    )


def _add_metrics(
    board: Scoreboard,
    runs: Mapping[int, ActiveRun],
    metrics: Mapping[str, np.ndarray],
    bounds: np.ndarray | None,
    steps: np.ndarray,
) -> dict[str, np.ndarray]:
    """As `Scoreboard.add_metrics`, with a note for each run whose mean leaves out episodes."""
    declared = next(iter(runs.values())).job.run.env.metrics
    columns = board.add_metrics(metrics, bounds, steps, [m.name for m in declared if m.may_be_flag])
    # In a game, a group has a return only where it was the run's own side.
    returns = {each.name for each in declared if each.agents}
    for row, name in board.metrics_with_gaps():
        if row in runs and name not in returns:
            runs[row].record.add_notes(
                f"some episodes gave no '{name}', and are left out of its mean; to count them, "
                "give the metric a default"
            )
    return columns


def _is_loss(column: str) -> bool:
    return column.endswith("_loss")


def _or_none(mean: float) -> float | None:
    return mean if math.isfinite(mean) else None


def _as_list(name: str, values: np.ndarray) -> list[Any]:
    """A column as a record holds it."""
    if name in HASHES:
        return hexadecimal(values)
    is_mean = name in ("score", "episode_length") or name.startswith(METRICS_PREFIX)
    return list(map(_or_none, values.tolist())) if is_mean else values.tolist()
