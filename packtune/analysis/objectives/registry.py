"""The objectives that a spec may name."""

from packtune.analysis.objectives.auc import AreaUnderCurve
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.score import FinalScore
from packtune.analysis.objectives.steps_to_target import StepsToTarget
from packtune.search_spaces.spec import Spec

OBJECTIVES: dict[str, Objective] = {
    "score": FinalScore(),
    "auc": AreaUnderCurve(),
    "steps_to_target": StepsToTarget(),
}


def objective_of(spec: Spec) -> Objective:
    return OBJECTIVES[spec.objective]
