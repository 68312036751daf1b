"""`objective: score` ranks configs by their final score."""

from packtune.analysis.objectives.base import ScoreObjective


class FinalScore(ScoreObjective):
    """A run's score at its last iteration, or at the step at which its sweep compares runs."""

    label = "score"
    column = "compared_score"
