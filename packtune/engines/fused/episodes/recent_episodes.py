"""Follows a run's finished episodes, for `restore_best` and `adaptive_gamma`."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from packtune.store.runs.scores import Episode

WINDOW = 100
GAMMA_MOMENTUM, HORIZON_PERCENTILE, HORIZONS = 0.98, 80, 3


@dataclass
class RecentEpisodes:
    """A run's current gamma, its best mean return, and the episodes on which they rest.

    `top_lengths` are those of the last episodes that reached `top_return`. Checkpoints store these
    fields by name.
    """

    gamma: float
    returns: list[float] = field(default_factory=list)
    best_score: float | None = None
    top_return: float | None = None
    top_lengths: list[int] = field(default_factory=list)

    def is_new_best(self, episodes: Sequence[Episode]) -> bool:
        """Add an iteration's episodes, and say whether a full window's mean is now the highest."""
        self.returns = (self.returns + [each[0] for each in episodes])[-WINDOW:]
        score = sum(self.returns) / WINDOW
        if len(self.returns) < WINDOW or (self.best_score is not None and score <= self.best_score):
            return False
        self.best_score = score
        return True

    def adapt_gamma(self, episodes: Sequence[Episode], max_return: float | None) -> None:
        """Move gamma towards 1 - 1 / (3 h), where h is the length within which most episodes
        reach `max_return`. Without one, the highest return so far counts."""
        for episode_return, length in episodes:
            if max_return is None and (self.top_return is None or episode_return > self.top_return):
                self.top_return, self.top_lengths = episode_return, []
            bar = self.top_return if max_return is None else max_return
            if bar is not None and episode_return >= bar:
                self.top_lengths.append(length)
        self.top_lengths = self.top_lengths[-WINDOW:]
        if self.top_lengths:
            horizon = float(np.percentile(self.top_lengths, HORIZON_PERCENTILE))
            target = 1 - 1 / (HORIZONS * horizon)
            self.gamma = GAMMA_MOMENTUM * self.gamma + (1 - GAMMA_MOMENTUM) * target
