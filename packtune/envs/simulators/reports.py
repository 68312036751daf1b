"""What the driver learns of a simulator from the process that has examined it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from packtune.envs.stepping.metrics import read_vector_metrics
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.schema.metrics import Metric


class Played(NamedTuple):
    """A step of random play in some of its envs: which `ends` an episode, and the `info`."""

    ends: np.ndarray
    info: dict[str, Any]


class Report(NamedTuple):
    facts: EnvFacts
    played: list[Played]


class RecordedPlayer:
    """Shows the examination's steps as a `Player` would its own, over and over."""

    def __init__(self, played: Sequence[Played]) -> None:
        self._played, self._next = played, 0

    def reset(self) -> None:
        self._next = 0

    def step(self) -> None:
        self.ended, self.info = self._played[self._next % len(self._played)]
        self.is_done, self._next = bool(self.ended.any()), self._next + 1

    def metric_values(self, metrics: Sequence[Metric]) -> np.ndarray:
        read_vector_metrics(metrics, self.info, values := np.empty((len(self.ended), len(metrics))))
        return values
