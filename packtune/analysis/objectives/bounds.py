"""The ends that an objective cannot pass by its nature, such as 0 and 1 for a success rate."""

import numpy as np

from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.registry import has_given_ranges, is_log_scaled
from packtune.analysis.uncertainty import UNBOUNDED
from packtune.search_spaces.schema.spec import Spec

# Gymnasium's envs and Stable-Baselines3 give these names to a flag and to its mean.
_NAMES_OF_SHARES = ("is_success", "success_rate")


def value_bounds(spec: Spec, objective: Objective) -> tuple[float, float]:
    """The lowest and highest value that a run can have, in the objective's own unit."""
    for metric in spec.all_metrics:
        if objective.column in (metric.column, metric.evaluation_column):
            is_named = metric.name.endswith(_NAMES_OF_SHARES) and metric.reduce != "sum"
            return (0, 1) if is_named else UNBOUNDED
    return (0, np.inf) if objective.column == "steps_to_target" else UNBOUNDED


def fitness_bounds(spec: Spec, objective: Objective) -> tuple[float, float]:
    """The same for its fitness, on the scale that `run_fitness` gives a list of envs."""
    ends = objective.sign * np.array(value_bounds(spec, objective), float)
    if is_log_scaled(spec, objective):
        ends = np.sign(ends) * np.log1p(np.abs(ends))
    elif spec.envs[1:]:
        if not has_given_ranges(spec, objective):
            return UNBOUNDED
        worse, better = np.sort(objective.sign * np.array(list(spec.score_ranges.values()))).T
        ends = (ends[:, None] - worse) / (better - worse)
    return float(ends.min()) + 0.0, float(ends.max()) + 0.0
