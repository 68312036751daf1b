"""`objective: metrics.NAME` and `evaluation.NAME` rank configs by that column of `runs`."""

import numpy as np

from packtune.analysis.objectives.base import Runs, TrainedObjective
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.search_spaces.schema.spec import Spec


class ResultColumn(TrainedObjective):
    """A metric's mean over the last training episodes, or a result of the final evaluation."""

    def __init__(self, column: str) -> None:
        self.label, self.is_return = column, column == EVALUATION_SCORE

    def values(self, spec: Spec, runs: Runs) -> np.ndarray:
        return np.asarray(runs[self.label], float)
