"""Keeps the books of a stack on a GPU in arrays, and touches a run's record only when asked to."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from packtune.engines.table import IterationTable
from packtune.store.runs.scores import has_enough_episodes
from packtune.store.runs.stack_scores import HASHES, StackScoreboard, hexadecimal
from packtune.worker.bookkeeping import (
    ActiveRun,
    Bookkeeper,
    Ended,
    Outcomes,
    SaveVideo,
    failure_of,
    is_loss,
)

Columns = dict[str, np.ndarray]
_OPTIONAL = ("score", "episode_length")


class TableBookkeeper(Bookkeeper):
    """Gives the records that its base does, but for the hashes. Each run must keep its row."""

    def __init__(self, runs: Mapping[str, ActiveRun], gpus: float, save_video: SaveVideo) -> None:
        super().__init__(runs, gpus, save_video)
        self._waiting: list[tuple[Columns, Mapping[int, Mapping[str, float]]]] = []
        self._uncharged = 0.0
        self._training: dict[int, ActiveRun] = {}

    def _begin(self, table: IterationTable) -> dict[int, ActiveRun]:
        """A row that holds no run repeats one that does, and nobody reads it."""
        training = {row: self._runs[key] for key, row in table.rows.items()}
        filler = next(iter(training.values()))
        rows = [training.get(row, filler) for row in range(len(table.steps))]
        self._is_training = np.array([row in training for row in range(len(rows))])
        self._scoreboard = StackScoreboard([each.scoreboard for each in rows])
        self._used = {
            "iteration": np.array([each.record.iterations for each in rows]),
            "steps": np.array([each.record.steps for each in rows]),
            "seconds": np.array([each.record.seconds for each in rows]),
        }
        stops = [each.job.stop for each in rows]
        self._limits = {
            "iteration": _limits(each.job.pause_after or each.job.stop.iterations for each in rows),
            "steps": np.minimum(
                _limits(stop.steps for stop in stops), _limits(each.job.pause_at for each in rows)
            ),
            "seconds": _limits(stop.seconds for stop in stops),
            "score": _limits(stop.reward for stop in stops),
        }
        return training

    def add(self, outcomes: Outcomes, seconds: float) -> Ended:
        assert isinstance(outcomes, IterationTable)
        table, training = outcomes, self._training or self._begin(outcomes)
        self._training = training
        self._uncharged += seconds / len(table)
        keys = {row: training[row].record.key for row in self._suspects(table)}
        failures = {row: failure for row in keys if (failure := failure_of(table[keys[row]]))}
        ended: Ended = {keys[row]: failure for row, failure in failures.items()}
        self._finish(list(failures))
        for row in filter(self._is_training.__getitem__, table.frames):
            self._save_video(training[row].record, table.frames[row])

        added = {"iteration": 1, "steps": table.steps, "seconds": seconds}
        self._used = {name: self._used[name] + added[name] for name in added}
        columns = self._used | {"iteration_seconds": np.full(len(table.steps), seconds)}
        columns |= self._scoreboard.add(
            table.episodes, table.bounds, table.weights, columns["steps"]
        )
        occasional, missing = dict(table.occasional), {}
        for row in np.flatnonzero(self._is_training).tolist() if table.metrics else ():
            metrics = training[row].add_metrics(table.metrics_of(row), int(columns["steps"][row]))
            occasional[row] = {**occasional.get(row, {}), **metrics}
            missing[row] = training[row].missing_metric
        self._waiting.append((columns | dict(table.statistics), occasional))

        reached = {name: columns[name] >= limit for name, limit in self._limits.items()}
        for row in self._training_rows(reached["score"]):
            used = (columns[name][row] for name in ("episodes", "steps", "iteration", "seconds"))
            reached["score"][row] = has_enough_episodes(training[row].job.stop, *used)
        stopped = self._training_rows(np.any(list(reached.values()), axis=0))
        stopped = sorted({*stopped, *filter(missing.get, missing)})
        ended |= {training[row].record.key: missing.get(row) for row in stopped}
        self._finish(stopped)
        return ended

    def _suspects(self, table: IterationTable) -> list[int]:
        """The rows that may have failed."""
        losses = [column for name, column in table.statistics.items() if is_loss(name)]
        is_suspect = ~np.isfinite(np.column_stack([table.weights, *losses])).all(axis=1)
        is_suspect[[*table.failures]] = True
        for row, columns in table.occasional.items():
            is_suspect[row] |= not all(map(math.isfinite, columns.values()))
        return self._training_rows(is_suspect)

    def _training_rows(self, mask: np.ndarray) -> list[int]:
        return np.flatnonzero(mask & self._is_training).tolist()

    def _finish(self, rows: list[int]) -> None:
        self._enter(rows)
        self._is_training[rows] = False

    def catch_up(self) -> None:
        if self._waiting:
            self._enter(np.flatnonzero(self._is_training).tolist())
            self._waiting, self._uncharged = [], 0.0

    def _enter(self, rows: Sequence[int]) -> None:
        """Add the waiting iterations to the records of these rows."""
        self._charge((self._training[row] for row in rows), self._uncharged)
        if not rows or not self._waiting:
            return
        count, values = len(self._waiting), {}
        for name in self._waiting[0][0]:
            stacked = np.stack([columns[name][rows] for columns, _ in self._waiting], axis=1)
            values[name] = _as_list(name, stacked.ravel())
        occasions = [(at, each) for at, (_, each) in enumerate(self._waiting) if each]
        for index, row in enumerate(rows):
            own = {name: each[index * count : (index + 1) * count] for name, each in values.items()}
            for at, occasional in occasions:
                for name, value in occasional.get(row, {}).items():
                    own.setdefault(name, [None] * count)[at] = value
            self._training[row].record.extend(own)
            self._scoreboard.give_back(row, self._training[row].scoreboard)


def _limits(values: Iterable[float | None]) -> np.ndarray:
    return np.array([math.inf if each is None else each for each in values])


def _as_list(name: str, values: np.ndarray) -> list[Any]:
    if name in HASHES:
        return hexadecimal(values)
    if name in _OPTIONAL:
        return [None if math.isnan(each) else each for each in values.tolist()]
    return values.tolist()
