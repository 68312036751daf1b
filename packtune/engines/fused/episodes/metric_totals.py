"""Keeps in a stack's state what each episode under way has gathered of the sweep's metrics."""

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
    def __init__(self, metrics: Sequence[Metric], envs: int) -> None:
        self._metrics, self._envs = metrics, envs
        self.written = [each.written() for each in metrics]
        """What a checkpoint keeps, to tell whether its totals are of the same metrics."""

    def initial_state(self, is_known: bool = True) -> Arrays:
        if not self._metrics:
            return {}
        return {_TOTALS: new_totals(self._metrics, self._envs, is_known=is_known)}

    def restored(self, arrays: Arrays, written: list[object]) -> Arrays:
        """A saved state, made to fit where the sweep has gained or lost metrics since."""
        if written == self.written:
            return dict(arrays)
        kept = {name: each for name, each in arrays.items() if name not in (METRICS, _TOTALS)}
        latest = {
            n: np.stack([each] * self._envs) for n, each in wanted_info(self._metrics).items()
        }
        return kept | latest | self.initial_state(is_known=False)

    def add(self, state: Tensors, played: Outcomes) -> dict[str, np.ndarray]:
        """By name, the value of each episode that has ended. They lie as a `Summary`'s do."""
        if not self._metrics:
            return {}
        totals, *steps = to_host(state[_TOTALS], played.metrics[METRICS], played.done, played.real)
        found = episode_values(self._metrics, totals, *steps)
        state[_TOTALS].copy_(torch.from_numpy(totals))
        return found
