"""Computes a run's score and fingerprint, in the same way for every engine.

The score is the mean return of the latest episodes: the last `stop.window`, or by default those
that `final_window` counts.
"""

import hashlib
import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packtune.search_spaces.schema.metrics import METRICS_PREFIX
from packtune.search_spaces.schema.spec import Stop
from packtune.store.runs.records import RunRecord

Episode = tuple[float, int]
"""A finished episode's return and length."""
EPISODE = np.dtype([("return", "<f8"), ("length", "<i8")])
Episodes = Sequence[Episode] | np.ndarray
"""In the order in which they ended. An array of `EPISODE` spares a large stack the tuples."""

MOST_EPISODES, FEWEST_EPISODES = 100, 10
"""The bounds of the default window."""
_FEWEST_REPORTS = 4
SCORED_EPISODES = "scored_episodes"
"""The column of history with the size of the default window."""


def final_window(late: Any, held: Any) -> Any:
    """How many of the `held` latest episodes the default score counts. Takes numbers or arrays.

    They are the `late` ones, which ended in the last tenth of the run's steps. Where those are too
    few for a steady mean it reaches further back, but to no more than a quarter of all.
    """
    return np.maximum(late, np.minimum(FEWEST_EPISODES, -(-held // 4)))


def reports_window(values: Sequence[float], usual: int) -> int:
    """The window for a script's reports, each of which may be one episode's return or a mean.

    It is the `usual` one, unless that mean would lag behind the latest report by more than the
    reports ever jitter about a straight line. They are then means already, and the latest counts
    alone. One lucky episode never does: it jitters by more than it leads.
    """
    if len(values) < _FEWEST_REPORTS:
        return min(usual, 1)
    if not 1 < usual < MOST_EPISODES:
        return usual
    lag = abs(values[-1] - sum(values[-usual:]) / usual)
    return 1 if lag > np.abs(np.diff(values[-usual - 2 :], 2)).max() else usual


def last_tenth_begins(steps: Any) -> Any:
    return steps * 9 // 10


def as_array(episodes: Episodes) -> np.ndarray:
    return episodes if isinstance(episodes, np.ndarray) else np.array(list(episodes), EPISODE)


def _hash(*parts: bytes | memoryview) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:16]


def mean_of_given(values: Iterable[float]) -> float | None:
    given = [float(each) for each in values if math.isfinite(each)]
    return sum(given) / len(given) if given else None


def are_flags(values: Iterable[float]) -> bool:
    return all(each in (0, 1) for each in values if math.isfinite(each))


@dataclass
class Scoreboard:
    """Tracks a run's moving-average score, and the hashes by which reruns are compared.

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
    """A user's own trainer may report each metric at a pace of its own."""
    given: list[str] = field(default_factory=list)
    """The metrics that any episode has given."""
    flags: list[str] = field(default_factory=list)
    """Those of them that have only ever been 0 or 1."""
    holds_reports: bool = False
    """Whether its episodes are a script's reports."""

    @property
    def capacity(self) -> int:
        return self.window or MOST_EPISODES

    def _joined(self, held: list[Any], new: np.ndarray) -> list[Any]:
        return (held + new[-self.capacity :].tolist())[-self.capacity :]

    def _with_ends(self, ends: list[int], count: int, steps: int) -> list[int]:
        return [] if self.window else self._joined(ends, np.full(count, steps))

    def _counted(self, values: list[Any], ends: list[int], steps: int) -> list[Any]:
        if self.window:
            return values
        late = len(ends) - bisect_right(ends, last_tenth_begins(steps))
        count = int(final_window(late, len(ends)))
        count = reports_window(values, count) if self.holds_reports else count
        return values[len(values) - count :]

    def add_metrics(
        self, values: Mapping[str, np.ndarray], steps: int, may_be_flags: Collection[str] = ()
    ) -> dict[str, float | None]:
        """Record an iteration's episodes. Returns each metric's mean, as a column of history."""
        self.metrics = {n: self._joined(self.metrics.get(n, []), v) for n, v in values.items()}
        self.metric_ends = {
            name: self._with_ends(self.metric_ends.get(name, []), len(each), steps)
            for name, each in values.items()
        }
        numbers = set(self.given) - set(self.flags)
        self.given = [n for n in values if n in self.given or np.isfinite(values[n]).any()]
        self.flags = [
            name
            for name in self.given
            if name in may_be_flags and name not in numbers and are_flags(values[name].tolist())
        ]
        return {
            METRICS_PREFIX + name: self.mean(name, self._counted(v, self.metric_ends[name], steps))
            for name, v in self.metrics.items()
        }

    def mean(self, metric: str, values: Collection[float]) -> float | None:
        """Over some episodes. One without a value is left out, but a missing flag is false."""
        is_flag = metric in self.flags and are_flags(values)
        return mean_of_given([each == 1 for each in values] if is_flag else values)

    def add(self, episodes: Episodes, weights: np.ndarray, steps: int) -> dict[str, Any]:
        """Record an iteration, after which the run has `steps`. Returns its entries for history."""
        ended = as_array(episodes)
        self.episodes += len(ended)
        self.returns = self._joined(self.returns, ended["return"])
        self.lengths = self._joined(self.lengths, ended["length"])
        self.ends = self._with_ends(self.ends, len(ended), steps)
        self.returns_hash = _hash(self.returns_hash.encode(), ended["return"].tobytes())
        self.lengths_hash = _hash(self.lengths_hash.encode(), ended["length"].tobytes())
        weights_hash = _hash(np.ascontiguousarray(weights, "<f4").data)
        returns = self._counted(self.returns, self.ends, steps)
        lengths = self.lengths[len(self.lengths) - len(returns) :]
        score = sum(returns) / len(returns) if returns else math.nan
        return {
            "score": score if math.isfinite(score) else None,
            "episodes": self.episodes,
            **({} if self.window else {SCORED_EPISODES: len(returns)}),
            "episode_length": sum(lengths) / len(lengths) if any(lengths) else None,
            "fingerprint": _hash(weights_hash.encode(), self.returns_hash.encode()),
            "returns_hash": self.returns_hash,
            "lengths_hash": self.lengths_hash,
            "weights_hash": weights_hash,
        }


def has_enough_episodes(
    stop: Stop, episodes: Any, steps: Any, iterations: Any, seconds: Any
) -> Any:
    """Whether a run's score may count towards a target. Takes numbers or arrays.

    That takes a full window, so that a few lucky episodes meet no target. But a good policy may
    have such long episodes that its whole budget holds fewer. Then `FEWEST_EPISODES` will do, or
    all that there is room for at its pace. A script's reports may be means, so it waits for no
    more than a tenth of those.
    """
    wanted = stop.window or FEWEST_EPISODES
    used = (stop.steps, steps), (stop.iterations, iterations), (stop.seconds, seconds)
    shares = [amount / budget for budget, amount in used if budget]
    if stop.waits_for_full_window or not shares:
        return episodes >= wanted
    room = np.floor(episodes / np.maximum(np.max(shares, axis=0), 1e-12))
    if stop.counts_reports and not stop.window:
        return episodes >= np.clip(room // 10, 1, FEWEST_EPISODES)
    return episodes >= np.where(room >= wanted, wanted, np.clip(room, 1, FEWEST_EPISODES))


def has_stopped(stop: Stop, record: RunRecord) -> bool:
    """Whether a run is done: it has used up a budget, or met the reward.

    A user's own trainer is also done once it has ended by itself, unless its budget has grown.
    """
    if record.ended_under is not None and record.ended_under >= (stop.steps or 0):
        return True
    budgets = [
        (stop.steps, record.steps),
        (stop.iterations, record.iterations),
        (stop.seconds, record.seconds),
    ]
    if any(budget is not None and used >= budget for budget, used in budgets):
        return True
    if stop.reward is None or record.score is None or record.score < stop.reward:
        return False
    return bool(has_enough_episodes(stop, record.episodes, *(used for _, used in budgets)))
