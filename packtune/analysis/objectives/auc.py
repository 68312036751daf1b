"""`objective: auc` ranks configs by the area under their learning curves."""

import numpy as np

from packtune.analysis.measures import lowest_score_seen
from packtune.analysis.objectives.base import Runs, TrainedObjective
from packtune.search_spaces.schema.spec import Spec


class AreaUnderCurve(TrainedObjective):
    """The mean of a run's score over its steps, which favours quick learners."""

    label = "area under the curve"
    is_return = True

    def values(self, spec: Spec, runs: Runs) -> np.ndarray:
        return np.asarray(runs["auc"], float)

    def worst_value(self, spec: Spec, runs: Runs) -> float | np.ndarray:
        return lowest_score_seen(runs) if self.sign > 0 else super().worst_value(spec, runs)

    def spec_fault(self, spec: Spec) -> str | None:
        if spec.stop.reward is not None and not spec.stop.steps:
            return (
                "needs stop.steps: a run that ends early at stop.reward is credited with its last "
                "score up to that many steps"
            )
        return None
