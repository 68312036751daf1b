"""`objective: metrics.NAME` and `evaluation.NAME` rank configs by that column of `runs`."""

from packtune.analysis.objectives.base import TrainedObjective
from packtune.search_spaces.schema.metrics import EVALUATION_PREFIX, EVALUATION_SCORE
from packtune.search_spaces.schema.spec import Spec

# Gymnasium's envs and Stable-Baselines3 give these names to a flag and to its mean.
_NAMES_OF_SHARES = ("is_success", "success_rate")


class ResultColumn(TrainedObjective):
    """The objective where `search.objective` names `metrics.NAME` or `evaluation.NAME`."""

    def __init__(self, column: str) -> None:
        self.label = self.column = column
        self.is_return = column == EVALUATION_SCORE
        self.is_of_last_policy = column.startswith(EVALUATION_PREFIX)

    def bounds(self, spec: Spec) -> tuple[float, float]:
        """The mean of a flag lies within 0 and 1. Only a folder of format 5 records its flags."""
        for metric in spec.all_metrics:
            is_named = metric.name.endswith(_NAMES_OF_SHARES) and metric.reduce != "sum"
            is_share = is_named or metric.name in spec.flags
            if is_share and self.column in (metric.column, metric.evaluation_column):
                return 0, 1
        return super().bounds(spec)
