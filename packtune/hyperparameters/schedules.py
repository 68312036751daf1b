"""The spec's `schedules`: factors on a run's numbers that change as it trains.

A config's parameters hold each as plain data under `schedules.NAME`, with its length in `steps`.
"""

import bisect
import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import SCHEDULE_PREFIX, Refusal, with_prefix
from packtune.hyperparameters.values import Count, NonNegative, UnitInterval, respelt

P = TypeVar("P", bound=AlgorithmParams)
Written = Mapping[str, Any]
"""A schedule as `ScheduleSpec.written` gives it."""
_CURVES = "cosine", "linear"
_Points = Annotated[list[tuple[UnitInterval, NonNegative]], Field(min_length=1, max_length=1000)]


class Curve(BaseModel):
    """The factor rises from 0 to 1 over the fraction `warmup`, and then moves to `to`."""

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    to: NonNegative = 0.0
    warmup: Annotated[NonNegative, Field(lt=1)] = 0.0


class ScheduleSpec(BaseModel):
    """One entry of `schedules`. `warmup` alone is a curve that stays at 1.

    `points` are pairs of a fraction and a factor, joined by lines. `steps` is the length.
    """

    model_config = ConfigDict(frozen=True, defer_build=True, extra="forbid")

    cosine: Curve | None = None
    linear: Curve | None = None
    warmup: Annotated[NonNegative, Field(gt=0, lt=1)] | None = None
    points: _Points | None = None
    steps: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _bare_curve(cls, value: Any) -> Any:
        """`cosine`, and `{cosine: }`, are that curve with its defaults."""
        if (name := respelt(value, _CURVES)) in _CURVES:
            return {name: {}}
        if isinstance(value, cls):
            return value
        if not isinstance(value, Mapping):
            raise ValueError("expected a schedule, such as {cosine: {to: 0, warmup: 0.05}}")
        is_bare = all(each is None for key, each in value.items() if key != "steps")
        bare = [name for name in _CURVES if name in value] if is_bare else []
        return {**value, **{name: {} for name in bare}}

    @model_validator(mode="after")
    def _has_one_form(self) -> Self:
        if self.warmup and (self.cosine or self.linear):
            raise ValueError("put warmup within the curve, as in {cosine: {warmup: 0.05}}")
        if sum(bool(each) for each in (self.cosine, self.linear, self.warmup, self.points)) != 1:
            raise ValueError("expected one of cosine, linear, warmup and points")
        fractions = [fraction for fraction, _ in self.points or ()]
        if fractions != sorted(fractions):
            raise ValueError("expected points [fraction of the steps, factor] in rising order")
        return self

    def written(self, steps: int | None = None) -> dict[str, Any]:
        """As plain data, which ids hash. `steps` is its length, unless it has one of its own."""
        if self.points:
            form: dict[str, Any] = {"points": [[float(x), float(y)] for x, y in self.points]}
        else:
            curve = self.cosine or self.linear or Curve(to=1.0, warmup=self.warmup or 0.0)
            name = "cosine" if self.cosine else "linear"
            form = {name: {"to": float(curve.to), "warmup": float(curve.warmup)}}
        return form | ({"steps": length} if (length := self.steps or steps) else {})

    def factor(self, done: float) -> float:
        """The factor once this fraction of its length is done."""
        return factor(self.written(), done)


def factor(schedule: Written, done: float, stride: float = 0.0) -> float:
    """The factor for an iteration that begins at the fraction `done` and takes a further `stride`.

    A warm-up counts that iteration as done, so that the first one is not lost to a factor of 0.
    """
    if points := schedule.get("points"):
        after = bisect.bisect_right(points, done, key=lambda point: point[0])
        (start, first), (end, last) = points[max(after - 1, 0)], points[min(after, len(points) - 1)]
        return float(first + (last - first) * (done - start) / (end - start or 1))
    curve = schedule.get("cosine") or schedule["linear"]
    if done < (warmup := curve["warmup"]):
        return float(min((done + stride) / warmup, 1.0))
    moved = min((done - warmup) / (1 - warmup), 1.0)
    if "cosine" in schedule:
        moved = (1 - math.cos(math.pi * moved)) / 2
    return float(curve["to"] if moved == 1 else 1 + (curve["to"] - 1) * moved)


def schedules_of(params: AlgorithmParams) -> dict[str, Written]:
    """A config's schedules, by the name of the number that each multiplies."""
    return with_prefix(vars(params), SCHEDULE_PREFIX)


def at_step(params: P, steps: int) -> P:
    """The parameters for the iteration that begins at this step, with each factor applied."""
    changes = {}
    for name, schedule in schedules_of(params).items():
        by = factor(schedule, steps / schedule["steps"], params.batch_rows / schedule["steps"])
        for each in _scaled_together(params, name):
            if (value := getattr(params, each)) is not None:
                # PBT may have moved the value since its range was checked.
                changes[each] = min(value * by, _upper_limit(params, each))
    return params.replace(**changes) if changes else params


def _scaled_together(params: AlgorithmParams, name: str) -> list[str]:
    """A number, and the value to which a setting such as `lr_schedule` moves it."""
    decay = params.schedules().get(name)
    return [name, decay.final_value] if decay else [name]


def _upper_limit(params: AlgorithmParams, name: str) -> float:
    notes = getattr(params.declared[name].annotation, "__metadata__", ())
    rules = [rule for note in notes for rule in getattr(note, "metadata", [note])]
    return float(min((rule.le for rule in rules if hasattr(rule, "le")), default=math.inf))


def why_unschedulable(kind: type[AlgorithmParams], name: str) -> str | None:
    """Why no config of an algorithm can have a schedule for `name`, if that is so."""
    if name not in kind.declared:
        return f"{kind.algorithm} has no parameter {name}"
    if name not in kind.float_numbers():
        return f"{name} is fixed for a whole run: only a per-run float, such as a rate, can move"
    if name in kind.starting_parameters:
        return f"{name} only sets where a run starts, so a schedule would change nothing"
    if name in ("lr_decay", *(each.final_value for each in kind.schedules().values())):
        return f"{name} is itself part of a schedule; schedule the number that it moves"
    return None


def why_idle(params: AlgorithmParams, name: str) -> str | None:
    """Why a schedule for the number `name` would change nothing in this config, if that is so."""
    condition = params.declared[name].only_if
    if condition and not condition.holds(params):
        return f"{name} has an effect only if {condition.text}"
    if not any(getattr(params, each) for each in _scaled_together(params, name)):
        value = "null" if getattr(params, name) is None else 0
        return f"a schedule multiplies {name}, which is {value}; set it under params"
    return None


def schedule_refusals(params: AlgorithmParams) -> Iterator[Refusal]:
    """Yield the reason for each of a config's schedules that cannot be honoured."""
    for name, schedule in schedules_of(params).items():
        keys = SCHEDULE_PREFIX + name, name
        if reason := why_unschedulable(type(params), name):
            yield Refusal(keys, reason, refuses_spec=True)
        elif not schedule.get("steps"):
            reason = f"the schedule of {name} needs a length: set stop.steps, or its own steps"
            yield Refusal((*keys, "stop"), reason, refuses_spec=True)
        elif reason := why_idle(params, name):
            yield Refusal(keys, reason, is_harmless=True)
        elif name == "gamma" and getattr(params, "adaptive_gamma", False):
            yield Refusal((*keys, "adaptive_gamma"), "adaptive_gamma already moves gamma")
        elif reason := _why_out_of_range(params, name, schedule):
            yield Refusal(keys, reason)


def _why_out_of_range(params: AlgorithmParams, name: str, schedule: Written) -> str | None:
    """A rate, and a number that has a final value of its own, may reach 0."""
    may_end = name.rpartition("_")[2] == "lr" or name in params.schedules()
    if points := schedule.get("points"):
        factors = [by for _, by in points]
    else:
        factors = [factor(schedule, done, params.batch_rows / schedule["steps"]) for done in (0, 1)]
    for by in (min(factors), max(factors)):
        if (value := getattr(params, name) * by) or not may_end:
            try:
                params.declared[name].validated(value)
            except ValidationError as error:
                rule = error.errors()[0]["msg"].replace("Input", "it", 1)
                return f"its schedule's factor of {by:g} takes {name} to {value:g}, but {rule}"
    return None
