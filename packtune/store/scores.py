"""Computes a run's score and fingerprint, in the same way for every engine."""

import hashlib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from packtune.search_spaces.metrics import METRICS_PREFIX
from packtune.search_spaces.spec import Stop
from packtune.store.records import RunRecord

Episode = tuple[float, int]
"""A finished episode's return and length."""
EPISODE = np.dtype([("return", "<f8"), ("length", "<i8")])
Episodes = Sequence[Episode] | np.ndarray
"""In the order in which they ended. An array of `EPISODE` spares a large stack the tuples."""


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


@dataclass
class Scoreboard:
    """Tracks a run's moving-average score, and the hashes by which reruns are compared.

    `returns` and `lengths` are those of the last `window` episodes; the hashes cover all.
    """

    window: int
    episodes: int = 0
    returns: list[float] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    returns_hash: str = ""
    lengths_hash: str = ""
    metrics: dict[str, list[float]] = field(default_factory=dict)
    """By name, the values of the last `window` episodes. NaN where an episode gave none."""
    given: list[str] = field(default_factory=list)
    """The metrics that any episode has given."""

    def add_metrics(self, values: Mapping[str, np.ndarray]) -> dict[str, float | None]:
        """Record an iteration's episodes. Returns each metric's mean, as a column of history."""
        latest = slice(-self.window, None)
        self.metrics = {
            name: (self.metrics.get(name, []) + each[latest].tolist())[latest]
            for name, each in values.items()
        }
        means = {name: mean_of_given(each) for name, each in self.metrics.items()}
        self.given = [name for name in means if name in self.given or means[name] is not None]
        return {METRICS_PREFIX + name: mean for name, mean in means.items()}

    def add(self, episodes: Episodes, weights: np.ndarray) -> dict[str, Any]:
        """Record an iteration's episodes and weights. Returns its entries for the run's history."""
        ended, latest = as_array(episodes), slice(-self.window, None)
        returns, lengths = ended["return"], ended["length"]
        self.episodes += len(ended)
        self.returns = (self.returns + returns[latest].tolist())[latest]
        self.lengths = (self.lengths + lengths[latest].tolist())[latest]
        self.returns_hash = _hash(self.returns_hash.encode(), returns.tobytes())
        self.lengths_hash = _hash(self.lengths_hash.encode(), lengths.tobytes())
        weights_hash = _hash(np.ascontiguousarray(weights, "<f4").data)
        score = sum(self.returns) / len(self.returns) if self.returns else math.nan
        return {
            "score": score if math.isfinite(score) else None,
            "episodes": self.episodes,
            "episode_length": sum(self.lengths) / len(self.lengths) if any(self.lengths) else None,
            "fingerprint": _hash(weights_hash.encode(), self.returns_hash.encode()),
            "returns_hash": self.returns_hash,
            "lengths_hash": self.lengths_hash,
            "weights_hash": weights_hash,
        }


def has_stopped(stop: Stop, record: RunRecord) -> bool:
    """Whether a run is done: it has used up a budget, or met the reward over a full window.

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
    if stop.reward is None or record.score is None:
        return False
    return record.episodes >= stop.window and record.score >= stop.reward
