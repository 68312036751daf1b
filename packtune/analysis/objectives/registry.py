"""The objectives that a spec may name."""

import copy
from collections.abc import Iterator

from packtune.analysis.objectives.auc import AreaUnderCurve
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.column import ResultColumn
from packtune.analysis.objectives.score import FinalScore
from packtune.analysis.objectives.steps_to_target import StepsToTarget
from packtune.errors import not_one_of
from packtune.hyperparameters.parameter import ENV_PREFIX
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.search_spaces.schema.spec import Spec

OBJECTIVES: dict[str, Objective] = {
    "score": FinalScore(),
    "auc": AreaUnderCurve(),
    "steps_to_target": StepsToTarget(),
}


def objective_of(spec: Spec) -> Objective:
    name = spec.objective
    objective = copy.copy(OBJECTIVES[name]) if name in OBJECTIVES else ResultColumn(name)
    objective.direction = spec.search.direction or objective.direction
    return objective


def objective_faults(spec: Spec, has_stop_and_checks: bool) -> Iterator[tuple[KeyPath, str]]:
    """Yield each mistake in a spec's choice of objective, with the key that it concerns.

    `has_stop_and_checks` is false where those sections did not validate.
    """
    name, path = spec.objective, ("search", "objective")
    if name not in (*OBJECTIVES, *spec.result_columns):
        named = [*OBJECTIVES, EVALUATION_SCORE, *spec.result_columns]
        if any(each.name == name for each in spec.metrics):
            yield path, f"write metrics.{name} for training, or evaluation.{name}"
        else:
            yield path, f"{not_one_of(name, dict.fromkeys(named))}; for a key of info, metrics.NAME"
        return
    objective = objective_of(spec)
    if spec.score_ranges and not spec.search.objective and not objective.is_return:
        reason = f"under stop.reward configs rank by {name}"
        yield ("score_ranges",), f"{reason}; name the objective that these ranges are for"
    if has_stop_and_checks and (fault := objective.spec_fault(spec)):
        yield path, fault
    is_of_returns = objective.is_return or not spec.search.objective
    if spec.search.direction == "min" and is_of_returns and spec.target is not None:
        reason = "stop.reward and checks.reward are met by a score that is high enough"
        yield ("search", "direction"), f"min ranks low scores first, but {reason}"
    if not objective.is_reversible and objective.direction != OBJECTIVES[name].direction:
        yield ("search", "direction"), f"{name} has only the direction {OBJECTIVES[name].direction}"


def has_given_ranges(spec: Spec, objective: Objective) -> bool:
    """Whether the spec has `score_ranges` in this objective's unit, to normalise it by."""
    own = objective_of(spec)
    is_alike = objective.label == own.label or (objective.is_return and own.is_return)
    return bool(spec.score_ranges) and is_alike


def is_log_scaled(spec: Spec, objective: Objective) -> bool:
    """Whether results on several envs are averaged as logarithms, for lack of `score_ranges`."""
    has_ranges = has_given_ranges(spec, objective) or spec.has_first_defaults
    return bool(spec.envs[1:]) and not has_ranges


def fitness_sign(spec: Spec) -> int:
    """The factor that turns fitness back into the objective: -1 if it is minimised on one env."""
    return 1 if spec.envs[1:] else objective_of(spec).sign


def objective_title(spec: Spec, objective: Objective | None = None) -> str:
    """What a report calls a config's value of an objective, by default the spec's."""
    objective = objective or objective_of(spec)
    scale = "log-scaled " if is_log_scaled(spec, objective) else "normalised "
    return (scale if spec.envs[1:] else "") + objective.label


def incomparable_returns(spec: Spec) -> str | None:
    """A warning if configs are ranked by return, though the search may change the rewards."""
    evaluation = spec.evaluation if spec.ranks_by_evaluation else None
    fixed = {ENV_PREFIX + name for name in evaluation.env_config} if evaluation else set()
    names = [n for n in spec.varied if n == "wrappers" or n.startswith(ENV_PREFIX)]
    names = [name for name in names if name not in fixed]
    if not names or not (objective_of(spec).is_return or spec.objective == "steps_to_target"):
        return None
    metric = "evaluation.is_success" if spec.trainer_kind.has_policy else "metrics.is_success"
    can_evaluate_alike = "wrappers" not in names and spec.trainer_kind.has_policy
    alike = ", or by evaluation.score under one final_evaluation.env_config"
    return (
        f"The search varies {' and '.join(names)}, so the configs' returns may not be comparable: "
        "one that pays itself more would win. Rank by a metric instead, as in search: "
        f"{{objective: {metric}}}{alike if can_evaluate_alike else ''}."
    )
