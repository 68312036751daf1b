"""The objectives that a spec may name."""

import copy
from collections.abc import Iterator
from dataclasses import replace

from packtune.analysis.objectives.auc import AreaUnderCurve
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.column import ResultColumn
from packtune.analysis.objectives.cost import Cost
from packtune.analysis.objectives.rating import Rating
from packtune.analysis.objectives.score import FinalScore
from packtune.analysis.objectives.steps_to_target import StepsToTarget
from packtune.errors import not_one_of
from packtune.hyperparameters.parameter import ENV_PREFIX
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.metrics import EVALUATION_PREFIX, EVALUATION_SCORE
from packtune.search_spaces.schema.spec import RATING, Spec

OBJECTIVES: dict[str, Objective] = {
    "score": FinalScore(),
    "auc": AreaUnderCurve(),
    "steps_to_target": StepsToTarget(),
    "cost": Cost(),
    RATING: Rating(),
}


_OBJECTIVE, _DIRECTION = ("search", "objective"), ("search", "direction")
_Faults = Iterator[tuple[KeyPath, str]]


def objective_of(spec: Spec) -> Objective:
    """The objective that ranks the configs: the spec's only one, or the first of its two."""
    return _objective_at(spec, 0)


def second_objective_of(spec: Spec) -> Objective | None:
    """The objective that is set against the first to give a front, if the spec has one."""
    return _objective_at(spec, 1) if spec.second_objective else None


def training_objective_of(spec: Spec) -> Objective:
    """What stands for the objective while a run trains: the spec's `training_column`."""
    objective, column = objective_of(spec), spec.training_column
    found = FinalScore() if column == "score" else ResultColumn(column)
    found.direction = objective.direction if objective.is_reversible else "max"
    return found


def _objective_at(spec: Spec, place: int) -> Objective:
    name = spec.objectives[place]
    objective = copy.copy(OBJECTIVES[name]) if name in OBJECTIVES else ResultColumn(name)
    objective.direction = spec.search.directions[place] or objective.direction
    objective.is_second = place > 0
    return objective


def objective_faults(spec: Spec, has_stop_and_checks: bool) -> _Faults:
    """Yield each mistake in a spec's choice of objectives, with the key that it concerns.

    `has_stop_and_checks` is false where those sections did not validate.
    """
    spec = replace(spec, is_rated=True)  # It is the final ranking that must be possible.
    if faults := list(_naming_faults(spec)):
        yield from faults
        return
    if spec.score_ranges and not spec.search.objective and not _in_ranges(spec).is_return:
        reason = f"under stop.reward configs rank by {spec.objective}"
        yield ("score_ranges",), f"{reason}; name the objective that these ranges are for"
    for place, name in enumerate(spec.objectives):
        objective = _objective_at(spec, place)
        if has_stop_and_checks and (fault := objective.spec_fault(spec)):
            yield _OBJECTIVE, fault
        is_of_returns = objective.is_return or not spec.search.objective
        if spec.search.directions[place] == "min" and is_of_returns and spec.target is not None:
            reason = "stop.reward and checks.reward are met by a score that is high enough"
            yield _DIRECTION, f"min ranks low scores first, but {reason}"
        if not objective.is_reversible and objective.direction != OBJECTIVES[name].direction:
            yield _DIRECTION, f"{name} has only the direction {OBJECTIVES[name].direction}"
    yield from _pair_faults(spec)


def _naming_faults(spec: Spec) -> _Faults:
    named = dict.fromkeys([*OBJECTIVES, EVALUATION_SCORE, *spec.result_columns])
    for name in spec.objectives:
        is_metric = any(each.name == name for each in spec.metrics)
        is_idle_rating = name == RATING and not spec.self_play
        # A metric named cost, as in safe RL, must not be taken for the modelled time.
        if is_metric and (name not in named or name == "cost" or is_idle_rating):
            yield _OBJECTIVE, f"write metrics.{name} for training, or evaluation.{name}"
        elif name not in named:
            yield _OBJECTIVE, f"{not_one_of(name, named)}; for a key of info, metrics.NAME"
    if spec.second_objective == spec.objective:
        yield _OBJECTIVE, f"names {spec.objective} twice; a front needs two different objectives"


def _pair_faults(spec: Spec) -> _Faults:
    """The mistakes that only a list of objectives or of directions can have."""
    name, second = spec.second_objective, second_objective_of(spec)
    if not name or not second:
        if isinstance(spec.search.direction, list):
            yield _DIRECTION, "lists two directions, but there is one objective"
        return
    if spec.search.direction == "min" and (second.is_reversible or objective_of(spec).is_return):
        example = f"[max, min] for a high {spec.objective} and a low {name}"
        yield _DIRECTION, f"give one for each objective, as in {example}"
    if name.startswith(EVALUATION_PREFIX) and not spec.trainer_kind.has_policy:
        advice = "report it from your own code, and name metrics.NAME"
        yield _OBJECTIVE, f"packtune cannot evaluate your trainer's policy; {advice}"
    if name in ("score", EVALUATION_SCORE) and (reward := spec.stop.reward) is not None:
        reason = f"runs that stop at a reward all end near it, so {name} would show their overshoot"
        yield _OBJECTIVE, f"{reason}; move the reward from stop to checks: {{reward: {reward:g}}}"


def _in_ranges(spec: Spec) -> Objective:
    """The objective that `score_ranges` are for. Ratings need none, but their search does."""
    return OBJECTIVES["score"] if spec.ranks_by_tournament else objective_of(spec)


def has_given_ranges(spec: Spec, objective: Objective) -> bool:
    """Whether the spec has `score_ranges` in this objective's unit, to normalise it by."""
    own = _in_ranges(spec)
    is_alike = objective.label == own.label or (objective.is_return and own.is_return)
    return bool(spec.score_ranges) and is_alike


def is_scaled(spec: Spec, objective: Objective) -> bool:
    """Whether the objective's values are brought to one scale, as for a list of envs."""
    return bool(spec.envs[1:]) and objective.differs_by_env


def is_log_scaled(spec: Spec, objective: Objective) -> bool:
    """Whether results on several envs are averaged as logarithms, for lack of `score_ranges`."""
    has_ranges = has_given_ranges(spec, objective) or spec.has_first_defaults
    return is_scaled(spec, objective) and not has_ranges


def is_averaged_by_env(spec: Spec, objective: Objective) -> bool:
    """Whether a config's value is the mean of those on each env, which have no common range."""
    return is_log_scaled(spec, objective) or (bool(spec.envs[1:]) and not objective.pools_envs)


def fitness_sign(spec: Spec, objective: Objective | None = None) -> int:
    """The factor that turns fitness back into an objective: -1 if it is minimised and unscaled."""
    objective = objective or objective_of(spec)
    return 1 if is_scaled(spec, objective) else objective.sign


def objective_title(spec: Spec, objective: Objective | None = None) -> str:
    """What a report calls a config's value of an objective, by default the spec's."""
    objective = objective or objective_of(spec)
    scale = "log-scaled " if is_log_scaled(spec, objective) else "normalised "
    return (scale if is_scaled(spec, objective) else "") + objective.label


def incomparable_returns(spec: Spec) -> str | None:
    """A warning if an objective rests on returns, though the search may change the rewards."""
    on_returns = {
        name
        for place, name in enumerate(spec.objectives)
        if _objective_at(spec, place).is_return or name == "steps_to_target"
    }
    evaluation = spec.evaluation if on_returns == {EVALUATION_SCORE} else None
    fixed = {ENV_PREFIX + name for name in evaluation.env_config} if evaluation else set()
    names = [n for n in spec.varied if n == "wrappers" or n.startswith(ENV_PREFIX)]
    names = [name for name in names if name not in fixed]
    if not names or not on_returns or spec.ranks_by_tournament:
        return None
    metric = "evaluation.is_success" if spec.trainer_kind.has_policy else "metrics.is_success"
    can_evaluate_alike = "wrappers" not in names and spec.trainer_kind.has_policy
    alike = ", or by evaluation.score under one final_evaluation.env_config"
    return (
        f"The search varies {' and '.join(names)}, so the configs' returns may not be comparable: "
        "one that pays itself more would win. Rank by a metric instead, as in search: "
        f"{{objective: {metric}}}{alike if can_evaluate_alike else ''}."
    )
