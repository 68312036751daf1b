"""`objective: steps_to_target` ranks configs by how soon they reach a target score."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from packtune.analysis.measures import is_broken, lowest_score_seen
from packtune.analysis.objectives.base import Objective, Runs
from packtune.search_spaces.schema.spec import Spec


class StepsToTarget(Objective):
    """The env steps that a run took to reach the spec's target score."""

    label = "steps to target, misses penalised"
    column = "steps_to_target"
    direction = "min"
    is_reversible = False

    def worst_value(self, spec: Spec, runs: Runs) -> np.ndarray:
        """The penalty for a run that missed the target: one to two step budgets, by its shortfall.

        That gives a search a slope to follow before any run succeeds.
        """
        assert spec.target is not None
        budget = max([spec.stop.steps or 0, *runs["compared_steps"]])
        span = max(
            spec.target - min(_with_broken_as_lowest(runs, "lowest_score"), default=0), 1e-12
        )
        shortfall = (spec.target - _with_broken_as_lowest(runs, "compared_score")) / span
        return budget * (1 + np.clip(shortfall, 0, 1))

    def bounds(self, spec: Spec) -> tuple[float, float]:
        return 0, np.inf

    def leading_sort_keys(self, configs: Mapping[str, Any]) -> dict[str, Any]:
        return {"missed": -configs["reached"], "steps": configs["steps_to_target"]}

    def ranked_columns(self) -> dict[str, str]:
        return {"reached": "reached", "steps to target": "steps_to_target"}

    def in_words(self, spec: Spec, config: Mapping[str, Any]) -> str:
        if not config["reached"] > 0:
            return f"No seed reaches {spec.target:g}"
        share, steps = f"{config['reached']:.0%} of its seeds", config["steps_to_target"]
        return f"{share} reach {spec.target:g}, after {steps:,.0f} steps"

    def remark(self, spec: Spec) -> str | None:
        if spec.envs[1:]:
            return None
        return f"Configs rank by the share of seeds that reach {spec.target:g}, then by steps."

    def spec_fault(self, spec: Spec) -> str | None:
        return "needs stop.reward or checks.reward" if spec.target is None else None


def _with_broken_as_lowest(runs: Runs, column: str) -> np.ndarray:
    """A column of scores, with the lowest seen filled in for runs that broke or have no score."""
    values = np.asarray(runs[column], float)
    return np.where(is_broken(runs) | ~np.isfinite(values), lowest_score_seen(runs), values)
