"""`objective: score` ranks configs by their final score."""

import numpy as np

from packtune.analysis.measures import lowest_score_seen
from packtune.analysis.objectives.base import Runs, TrainedObjective
from packtune.search_spaces.schema.spec import Spec


class FinalScore(TrainedObjective):
    """A run's score at its last iteration, or at the step at which its sweep compares runs."""

    label = "score"
    is_return = True

    def values(self, spec: Spec, runs: Runs) -> np.ndarray:
        return np.asarray(runs["compared_score"], float)

    def worst_value(self, spec: Spec, runs: Runs) -> float | np.ndarray:
        return lowest_score_seen(runs) if self.sign > 0 else super().worst_value(spec, runs)
