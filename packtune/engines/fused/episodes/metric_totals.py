"""Turns the sweep's metrics, which envs give in `info` at each step, into a value an episode."""

from collections.abc import Sequence

import numpy as np
import torch

from packtune.engines.fused.device.transfers import to_host
from packtune.engines.fused.sampling.steps import Outcomes
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.metrics import METRICS, episode_values, new_totals, wanted_info
from packtune.search_spaces.schema.metrics import Metric

_TOTALS = "metric_totals"


class MetricTotals:
    """Keeps the running totals of unfinished episodes in the stack's state, so that they resume."""

    def __init__(self, metrics: Sequence[Metric], envs: int) -> None:
        self._metrics, self._envs = metrics, envs
        self.written = [each.written() for each in metrics]
        """The metrics' definitions. A checkpoint holds them, so that a resume can see a change."""

    def initial_state(self, is_known: bool = True) -> Arrays:
        if not self._metrics:
            return {}
        return {_TOTALS: new_totals(self._metrics, self._envs, is_known=is_known)}

    def restored(self, arrays: Arrays, written: list[object]) -> Arrays:
        """A run's saved state. If the metrics have changed, its unfinished episodes give none."""
        if written == self.written:
            return dict(arrays)
        kept = {name: each for name, each in arrays.items() if name not in (METRICS, _TOTALS)}
        latest = {
            n: np.stack([each] * self._envs) for n, each in wanted_info(self._metrics).items()
        }
        return kept | latest | self.initial_state(is_known=False)

    def add(self, state: Tensors, played: Outcomes) -> dict[str, np.ndarray]:
        """Add an iteration. Returns each metric's values, in the order of `Summary.episodes`."""
        if not self._metrics:
            return {}
        totals, *steps = to_host(state[_TOTALS], played.metrics[METRICS], played.done, played.real)
        found = episode_values(self._metrics, totals, *steps)
        state[_TOTALS].copy_(torch.from_numpy(totals))
        return found
