"""`objective: rating` ranks the configs of a self-play sweep by its tournament."""

import numpy as np

from packtune.analysis.objectives.base import Objective, Runs
from packtune.hyperparameters.parameter import ENV_PREFIX
from packtune.search_spaces.schema.spec import RATING, Spec


class Rating(Objective):
    """A run's Elo rating, on which random play has 0.

    Only a finished run has one, and only after the search. So the search itself uses the score.
    """

    label = column = RATING
    is_reversible = False
    differs_by_env = False
    pools_envs = False
    is_of_last_policy = True

    def worst_value(self, spec: Spec, runs: Runs) -> float:
        """A run that broke counts as no better than random play."""
        values = self.values(spec, runs)
        return float(np.min(values[np.isfinite(values)], initial=0)) if spec.is_rated else np.nan

    def is_pending(self, spec: Spec, runs: Runs) -> np.ndarray:
        """A finished run waits too, until its matches have been played."""
        is_finished = np.asarray(runs["status"]) == "finished"
        return super().is_pending(spec, runs) | (is_finished & np.isnan(self.values(spec, runs)))

    def stand_ins(self, in_training: np.ndarray, runs: Runs) -> np.ndarray:
        """The rating that has the same place among the ratings as a run's score among theirs."""
        ratings = np.asarray(runs[self.column], float)
        if not (is_known := np.isfinite(ratings) & np.isfinite(in_training)).any():
            return np.zeros(len(ratings))
        return np.interp(in_training, np.sort(in_training[is_known]), np.sort(ratings[is_known]))

    def spec_fault(self, spec: Spec) -> str | None:
        if not spec.self_play:
            return "rating comes from a tournament, so it needs self_play"
        if self.is_second:
            return "a search cannot weigh ratings, which come after it; name rating first"
        if not (names := varied_games(spec)):
            return None
        one_game = "fix them for the tournament under final_evaluation.env_config, or "
        return (
            f"the search varies {' and '.join(names)}, and only runs of the same game can meet. "
            f"To rank them all, {'' if 'wrappers' in names else one_game}rank by their results "
            "against the fixed opponent, with search: {objective: score}"
        )


def varied_games(spec: Spec) -> list[str]:
    """The entries of a spec by which its configs' tournament games may differ."""
    fixed = spec.final_evaluation.env_config if spec.final_evaluation else {}
    names = (n for n in spec.varied if n == "wrappers" or n.startswith(ENV_PREFIX))
    return [n for n in names if n == "wrappers" or n.removeprefix(ENV_PREFIX) not in fixed]
