"""Turns the episodes of a trial's runs into each iteration's score, metrics and hashes.

All runs are rows of the same arrays, so an iteration takes no Python work for each of them. New
values come as one flat array with `bounds`: row i has those from `bounds[i]` to `bounds[i + 1]`.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from packtune.search_spaces.schema.metrics import METRICS_PREFIX
from packtune.store.runs.fingerprints import Sha256, SplitMix, from_hexadecimal
from packtune.store.runs.scores import MOST_EPISODES, SCORED_EPISODES, final_window, reports_window

# What a metric has been so far, which is the highest kind of any of its values. An episode without
# a flag counts as false, and one without a number is left out of the mean.
_ABSENT, _FLAG, _NUMBER = range(3)
_EPISODES_FOR_A_METRIC = 20


@dataclass(frozen=True)
class SavedScores:
    """One run's row of a `Scoreboard`. Checkpoints store these fields by their names.

    `returns` and `lengths` are those of the latest episodes, and the hashes cover all. Under the
    default window, `ends` has the run's steps after the iteration of each of those episodes.
    """

    window: int | None
    episodes: int = 0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    returns_hash: str = ""
    lengths_hash: str = ""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """By name, the values of the latest episodes. NaN where an episode gave none."""
    metric_ends: dict[str, list[int]] = field(default_factory=dict)
    """As `ends`. A user's own trainer may report each metric at a pace of its own."""
    given: list[str] = field(default_factory=list)
    """The metrics that any episode has given."""
    flags: list[str] = field(default_factory=list)
    """Those of them that have only ever been 0 or 1."""
    holds_reports: bool = False
    """Whether its episodes are a script's reports."""

    def kind_of(self, metric: str) -> int:
        return _FLAG if metric in self.flags else _NUMBER if metric in self.given else _ABSENT

    def evaluated(self, metric: str, values: np.ndarray, may_be_flag: bool) -> float:
        """A metric's mean over the episodes of this run's final evaluation. NaN if it has none."""
        kind = _kinds(values, np.array(may_be_flag)).max(initial=self.kind_of(metric))
        window = np.append(np.zeros(1), values)[None]
        return _metric_means(window, np.arange(window.size) > 0, np.array([kind])).item()


def _kinds(values: np.ndarray, may_be_flag: np.ndarray) -> np.ndarray:
    is_flag = may_be_flag & ((values == 0) | (values == 1))
    return np.where(is_flag, _FLAG, np.where(np.isfinite(values), _NUMBER, _ABSENT))


def _means(values: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Over the last axis. It adds in order, since numpy's own sum would round by the width."""
    with np.errstate(all="ignore"):
        return np.where(is_counted, values, 0).cumsum(-1)[..., -1] / is_counted.sum(-1)


def _metric_means(values: np.ndarray, is_counted: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    is_flag = kinds[:, None] == _FLAG
    is_counted = is_counted & (is_flag | np.isfinite(values))
    return _means(np.where(is_flag, values == 1, values), is_counted)


class _Window:
    """The latest values of each row, and which of them count towards its mean.

    `values` is [series, rows, width]. A row ends with its latest value, and has zeros before its
    first. Series 0 holds the `ends`.
    """

    def __init__(self, runs: Sequence[SavedScores], *series: Sequence[Sequence[float]]) -> None:
        self.size, self.capacity = runs[0].window, runs[0].window or MOST_EPISODES
        self._of_scripts = [row for row, run in enumerate(runs) if run.holds_reports]
        self.held = np.array([len(each) for each in series[1]])
        width = max(int(self.held.max()), 1)
        padded = [[[0] * (width - len(row)) + list(row) for row in each] for each in series]
        self.values = np.array(padded, float)

    def add(self, counts: np.ndarray, steps: np.ndarray, *series: np.ndarray) -> np.ndarray:
        """Append `counts` values to each row. Returns [rows, width]: whether each one counts."""
        depth, rows, width = self.values.shape
        self.held = np.minimum(self.held + counts, self.capacity)
        ages = np.arange(max(self.held.max(), 1))[::-1]
        # The new window is picked from a pool: a zero, the old window, and the new values.
        parts = (
            np.zeros((depth, 1)),
            self.values.reshape(depth, -1),
            [steps.repeat(counts), *series],
        )
        old_ends, new_ends = width * np.arange(1, rows + 1) + counts, rows * width + counts.cumsum()
        places = np.where(ages < counts[:, None], new_ends[:, None], old_ends[:, None]) - ages
        self.values = np.concatenate(parts, axis=1).take(places * (ages < self.held[:, None]), 1)
        if self.size:
            return ages < self.held[:, None]
        in_last_tenth = (self.values[0] > (steps * 9 // 10)[:, None]).sum(axis=1)
        counted = final_window(in_last_tenth, self.held)
        for row in self._of_scripts:
            counted[row] = reports_window(self.saved(row)[1], counted[row])
        return ages < counted[:, None]

    def saved(self, row: int) -> list[list[Any]]:
        """A row's values, as a list for each series."""
        ends, *others = self.values[:, row, self.values.shape[2] - self.held[row] :]
        return [[] if self.size else ends.astype(int).tolist(), *(each.tolist() for each in others)]


class Scoreboard:
    """The moving averages and hashes of some runs, all of which have the same `stop.window`.

    `add` and `add_metrics` enter an iteration, after which each run has `steps` in all. They return
    its columns of history, with an entry for each run, and NaN where there is no mean.
    """

    def __init__(self, runs: Sequence[SavedScores], hashing: Sha256 | SplitMix) -> None:
        self._runs, self._hashing = runs, hashing
        self._episodes = np.array([run.episodes for run in runs])
        self._returns_hash = from_hexadecimal([run.returns_hash for run in runs])
        self._lengths_hash = from_hexadecimal([run.lengths_hash for run in runs])
        series = zip(*((run.ends, run.returns, run.lengths) for run in runs), strict=True)
        self._latest = _Window(runs, *series)
        self._names: list[str] = []

    def add(
        self, episodes: np.ndarray, bounds: np.ndarray, weights: np.ndarray, steps: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Enter the episodes that ended, as an array of `EPISODE`, and the runs' flat weights."""
        returns, lengths = (np.ascontiguousarray(episodes[name]) for name in ("return", "length"))
        hashing, counts = self._hashing, bounds[1:] - bounds[:-1]
        self._returns_hash = hashing.extended(self._returns_hash, returns, bounds, self._episodes)
        self._lengths_hash = hashing.extended(self._lengths_hash, lengths, bounds, self._episodes)
        self._episodes, weights_hash = self._episodes + counts, hashing.of_weights(weights)
        is_counted = self._latest.add(counts, steps, returns, lengths)
        score, length = _means(self._latest.values[1:], is_counted)
        return {
            "score": np.where(np.isfinite(score), score, np.nan),
            "episodes": self._episodes,
            **({} if self._latest.size else {SCORED_EPISODES: is_counted.sum(axis=1)}),
            "episode_length": np.where(length > 0, length, np.nan),
            "fingerprint": hashing.combined(weights_hash, self._returns_hash),
            "returns_hash": self._returns_hash,
            "lengths_hash": self._lengths_hash,
            "weights_hash": weights_hash,
        }

    def add_metrics(
        self,
        metrics: Mapping[str, np.ndarray],
        bounds: np.ndarray | None,
        steps: np.ndarray,
        may_be_flags: Collection[str] = (),
    ) -> dict[str, np.ndarray]:
        """Enter each metric's new values. A board of one run needs no `bounds`."""
        if list(metrics) != self._names:
            self._begin_metrics(list(metrics))
        if not metrics:
            return {}
        values = np.concatenate(list(metrics.values()))
        counts = np.concatenate(
            [[len(each)] if bounds is None else np.diff(bounds) for each in metrics.values()]
        )
        cells = np.arange(len(counts)).repeat(counts)
        may_be_flag = np.repeat([name in may_be_flags for name in metrics], len(steps))
        np.maximum.at(self._kinds, cells, _kinds(values, may_be_flag[cells]))
        is_counted = self._metrics.add(counts, np.tile(steps, len(metrics)), values)
        self._has_gaps = ~np.isfinite(self._metrics.values[1]).all(axis=1)
        self._has_gaps[cells[~np.isfinite(values)]] = True
        means = _metric_means(self._metrics.values[1], is_counted, self._kinds)
        columns = (METRICS_PREFIX + name for name in metrics)
        return dict(zip(columns, means.reshape(len(metrics), -1), strict=True))

    def _begin_metrics(self, names: list[str]) -> None:
        """All metrics share one window, which has a row, or cell, for each metric of each run."""
        if self._names:
            self._runs = [self.saved(row) for row in range(len(self._runs))]
        self._names, cells = names, [(run, name) for name in names for run in self._runs]
        if cells:
            ends = [run.metric_ends.get(name, []) for run, name in cells]
            values = [run.metrics.get(name, []) for run, name in cells]
            self._metrics = _Window([run for run, _ in cells], ends, values)
            self._kinds = np.array([run.kind_of(name) for run, name in cells])

    def metrics_with_gaps(self) -> Iterator[tuple[int, str]]:
        """The row and name of each metric whose mean leaves out episodes that gave no number."""
        return self._cells(self._has_gaps & (self._kinds == _NUMBER)) if self._names else iter(())

    def absent_metrics(self) -> Iterator[tuple[int, str]]:
        """The row and name of each metric that none of its run's first episodes has given."""
        if self._names:
            is_overdue = self._metrics.held >= min(_EPISODES_FOR_A_METRIC, self._metrics.capacity)
            yield from self._cells(is_overdue & (self._kinds == _ABSENT))

    def _cells(self, chosen: np.ndarray) -> Iterator[tuple[int, str]]:
        for cell in np.flatnonzero(chosen).tolist():
            yield cell % len(self._runs), self._names[cell // len(self._runs)]

    def saved(self, row: int) -> SavedScores:
        ends, returns, lengths = self._latest.saved(row)
        cells = {name: index * len(self._runs) + row for index, name in enumerate(self._names)}
        metrics = {name: self._metrics.saved(cell) for name, cell in cells.items()}
        return replace(
            self._runs[row],
            episodes=int(self._episodes[row]),
            returns=returns,
            lengths=list(map(int, lengths)),
            ends=ends,
            returns_hash=f"{self._returns_hash[row]:016x}",
            lengths_hash=f"{self._lengths_hash[row]:016x}",
            metrics={name: values for name, (_, values) in metrics.items()},
            metric_ends={name: ends for name, (ends, _) in metrics.items()},
            given=[name for name, cell in cells.items() if self._kinds[cell] != _ABSENT],
            flags=[name for name, cell in cells.items() if self._kinds[cell] == _FLAG],
        )
