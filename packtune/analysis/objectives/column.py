"""`objective: metrics.NAME` and `evaluation.NAME` rank configs by that column of `runs`."""

from packtune.analysis.objectives.base import TrainedObjective
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE


class ResultColumn(TrainedObjective):
    """The objective where `search.objective` names `metrics.NAME` or `evaluation.NAME`."""

    def __init__(self, column: str) -> None:
        self.label = self.column = column
        self.is_return = column == EVALUATION_SCORE
