"""The base class that every objective implements."""

from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from packtune.analysis.measures import is_broken, lowest_score_seen
from packtune.analysis.statistics import iqm
from packtune.analysis.uncertainty import UNBOUNDED
from packtune.search_spaces.schema.spec import Spec

Runs = Mapping[str, Any]
"""Columns of the `runs` frame by name: that frame itself, or a dict of lists."""


class Objective:
    """Turns runs into the number by which their configs are ranked.

    The report calls it to rank, and a search calls it to prune and to guide its sampler. Both work
    with a run's *fitness*: its value, negated if need be, so that higher is better.
    """

    label: str
    """What a chart's axis calls it."""
    column: str
    """The column of `runs` with its values. To guide a search, it must be one of `MEASURES`."""
    direction: Literal["max", "min"] = "max"
    is_return = False
    """Whether its values are returns, which searched rewards would make incomparable."""
    is_reversible = True
    """Whether a spec may give it the other `direction`."""
    differs_by_env = True
    """Whether each env has its own scale of it, so that a list of envs must be brought to one."""
    pools_envs = True
    """Whether a config's runs on several envs are aggregated together, and not env by env."""
    is_of_last_policy = False
    """Whether it is measured after training, so that a run which has not ended has no value."""
    is_second = False
    """Whether it is the second of a spec's two, which gives the front and ranks nothing."""

    def values(self, spec: Spec, runs: Runs) -> np.ndarray:
        """Each run's value in its own unit, or NaN where it has none."""
        return np.asarray(runs[self.column], float)

    def worst_value(self, spec: Spec, runs: Runs) -> float | np.ndarray:
        """What a run counts as if it broke or has no value: by default the worst of these runs."""
        values = self.values(spec, runs)
        values = values[np.isfinite(values)]
        return self.sign * (self.sign * values).min() if len(values) else np.nan

    def is_pending(self, spec: Spec, runs: Runs) -> np.ndarray:
        """Which runs lack a value without having lost by that. Their configs have none either."""
        has_not_ended = np.isin(np.asarray(runs["status"]), ("running", "paused", "pruned"))
        return np.asarray(
            has_not_ended & np.isnan(self.values(spec, runs)) & self.is_of_last_policy
        )

    def stand_ins(self, in_training: np.ndarray, runs: Runs) -> np.ndarray:
        """If it `is_of_last_policy`: a model's fitness for pruned runs, from that in training."""
        return in_training

    def bounds(self, spec: Spec) -> tuple[float, float]:
        """The values that no run can pass by the objective's nature. Intervals end there."""
        return UNBOUNDED

    @property
    def sign(self) -> int:
        return 1 if self.direction == "max" else -1

    def fitness(self, spec: Spec, runs: Runs) -> np.ndarray:
        """Each run's fitness. A run that broke or has no value counts as `worst_value`."""
        values = self.values(spec, runs)
        counts = np.isfinite(values) & ~is_broken(runs)
        return self.sign * np.where(counts, values, self.worst_value(spec, runs))

    def aggregate(self, fitness: np.ndarray) -> np.ndarray:
        """A config's fitness from those of its runs, which lie along the last axis."""
        return iqm(fitness)

    def leading_sort_keys(self, configs: Mapping[str, Any]) -> dict[str, Any]:
        """Sort keys that take precedence over fitness when configs are ranked, lowest first."""
        return {}

    def ranked_columns(self) -> dict[str, str]:
        """The columns of `configs` behind `leading_sort_keys`, by their titles in a report."""
        return {}

    def in_words(self, spec: Spec, config: Mapping[str, Any]) -> str | None:
        """The report's sentence on the winner's result, if its bare value would be unclear."""
        return None

    def remark(self, spec: Spec) -> str | None:
        """A sentence for the report, where the ranking needs explaining."""
        return None

    def spec_fault(self, spec: Spec) -> str | None:
        """An error message if the spec lacks something that this objective needs."""
        return None


class TrainedObjective(Objective):
    """An objective whose quantity is also logged during training, as `spec.training_column`."""

    def worst_value(self, spec: Spec, runs: Runs) -> float | np.ndarray:
        """The worst value that any of these runs has had, also while it trained.

        Their final values alone may all be good, and breaking would then cost nothing.
        """
        values = self.values(spec, runs)
        # `worst_seen` is of the first objective's quantity.
        if self.is_second or not np.isfinite(values).any():
            return super().worst_value(spec, runs)
        return self.sign * np.nanmin(self.sign * np.concatenate([values, runs["worst_seen"]]))


class ScoreObjective(TrainedObjective):
    """An objective that summarises the curve of training scores."""

    is_return = True

    def worst_value(self, spec: Spec, runs: Runs) -> float | np.ndarray:
        return lowest_score_seen(runs) if self.sign > 0 else super().worst_value(spec, runs)
