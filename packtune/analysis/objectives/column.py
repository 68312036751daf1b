"""`objective: metrics.NAME` and `evaluation.NAME` rank configs by that column of `runs`."""

from packtune.analysis.objectives.base import TrainedObjective
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE


class ResultColumn(TrainedObjective):
    """A metric's mean over the last training episodes, or a result of the final evaluation."""

    def __init__(self, column: str) -> None:
        self.label = self.column = column
        self.is_return = column == EVALUATION_SCORE
