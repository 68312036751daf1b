"""`objective: auc` ranks configs by the area under their learning curves."""

from packtune.analysis.objectives.base import ScoreObjective
from packtune.search_spaces.schema.spec import Spec


class AreaUnderCurve(ScoreObjective):
    """The mean of a run's score over its steps, which favours quick learners."""

    label = "area under the curve"
    column = "auc"

    def spec_fault(self, spec: Spec) -> str | None:
        if spec.stop.reward is not None and not spec.stop.steps:
            return (
                "needs stop.steps: a run that ends early at stop.reward is credited with its last "
                "score up to that many steps"
            )
        return None
