"""How a parameter is declared.

A parameter is one annotated line in the class of the algorithms that have it:

    gamma: UnitInterval = number(0.99, "The discount.")

The annotation is its type and range. `number`, `shape` or `reservation` gives its role, its default
and its line in the manual. Validation, ids, stacking, the stack's tensors and
docs/reference/parameters.md all follow from that line.

Ids hash only the values that differ from their defaults, so a new parameter leaves old ids alone.
For the same reason a default never changes, unless `first_defaults` keeps the old one for ids.
"""

import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache, cached_property
from typing import Annotated, Any, ClassVar, NamedTuple, Self

from pydantic import BeforeValidator, TypeAdapter

from packtune.hyperparameters.values import (
    Flag,
    Number,
    OptionalNumber,
    from_number_text,
    respelt_as,
)

ENV_PREFIX, MODEL_PREFIX, RLLIB_PREFIX = "env_config.", "model_config.", "rllib."
SCHEDULE_PREFIX, SELF_PLAY_PREFIX = "schedules.", "self_play."
PASSED_PREFIXES = ENV_PREFIX, MODEL_PREFIX, RLLIB_PREFIX, SCHEDULE_PREFIX, SELF_PLAY_PREFIX
"""The prefixes of the settings that no algorithm declares, and that are held as they come."""
Integer = Annotated[int, BeforeValidator(from_number_text)]
# Plain types take what specs take for the built-in parameters, such as '1e-3' or 'yes'.
_AS_IN_SPECS = {
    repr(plain): ours
    for plain, ours in [
        (float, Number),
        (float | None, OptionalNumber),
        (int, Integer),
        (bool, Flag),
    ]
}


class Role(StrEnum):
    """Says whether runs that differ in a parameter can be trained as one stack."""

    NUMBER = "number"
    """Each run of a stack has its own value."""
    SHAPE = "shape"
    """The runs of a stack share one value."""
    RESERVATION = "reservation"
    """Shared too. It decides where or how a run is computed, not what it learns."""


@dataclass(frozen=True)
class Condition:
    """When a parameter has an effect. Elsewhere it takes its default."""

    text: str
    holds: Callable[[Any], bool]


def equals(name: str, *values: Any) -> Condition:
    """The condition that the parameter `name` has one of these values."""
    text = " or ".join(str(value).lower() for value in values)
    return Condition(f"{name} is {text}", lambda params: getattr(params, name) in values)


class Schedule(NamedTuple):
    """Names the parameters that anneal another: its kind of schedule, and its final value."""

    kind: str
    final_value: str


@dataclass(frozen=True)
class Parameter:
    """The declaration of one parameter. `annotation`, its type, is filled in by `Params`."""

    role: Role
    default: Any
    doc: str
    only_if: Condition | None = None
    schedule: Schedule | None = None
    annotation: Any = None

    @cached_property
    def _adapter(self) -> TypeAdapter[Any]:
        return TypeAdapter(self.annotation)

    def validated(self, value: Any) -> Any:
        """Convert a spec's value to this parameter's type. Raises pydantic's ValidationError."""
        return self._adapter.validate_python(respelt_as(self.annotation, value))

    @property
    def is_float(self) -> bool:
        return _holds_float(self.annotation)


def _holds_float(annotation: Any) -> bool:
    return annotation is float or any(map(_holds_float, typing.get_args(annotation)))


def number(
    default: Any, doc: str = "", only_if: Condition | None = None, schedule: Schedule | None = None
) -> Any:
    """Declare a parameter in which the runs of a stack may differ."""
    return Parameter(Role.NUMBER, default, doc, only_if, schedule)


def shape(default: Any, doc: str = "", only_if: Condition | None = None) -> Any:
    """Declare a parameter that the runs of a stack must share."""
    return Parameter(Role.SHAPE, default, doc, only_if)


def reservation(default: Any, doc: str, only_if: Condition | None = None) -> Any:
    """Declare a parameter that is left out of ids, unless the sweep searches it."""
    return Parameter(Role.RESERVATION, default, doc, only_if)


def _with_type(owner: type, name: str, parameter: Parameter) -> Parameter:
    """Fill in a declaration's type: as its class annotates it, or else as its default has it."""
    if parameter.annotation is not None:
        return parameter
    annotation = owner.__annotations__.get(name, type(parameter.default))
    if isinstance(annotation, str):
        annotation = eval(annotation, vars(sys.modules[owner.__module__]))
    return replace(parameter, annotation=_AS_IN_SPECS.get(repr(annotation), annotation))


class Params:
    """The values of one config's parameters, as read-only typed fields.

    A subclass declares parameters, and changes an inherited default by assigning a plain value.
    Schedules, and settings for self-play, the env, a user's module or RLlib, have dotted names.
    """

    declared: ClassVar[dict[str, Parameter]] = {}
    """Every parameter's declaration by its name, with those of the base classes first."""
    first_defaults: ClassVar[Mapping[str, Any]] = {}
    """The original default of each reservation whose default has changed. Ids still use these."""

    def __init_subclass__(cls) -> None:
        cls.declared = {}
        for owner in reversed(cls.__mro__):
            for name, value in list(vars(owner).items()):
                if isinstance(value, Parameter):
                    cls.declared[name] = _with_type(owner, name, value)
                    setattr(owner, name, cls.declared[name])
                elif name in cls.declared:
                    cls.declared[name] = replace(cls.declared[name], default=value)

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        """A parameter that `values` leaves out takes its default."""
        vars(self).update(self.defaults(), **values or {})

    @classmethod
    @cache
    def defaults(cls) -> Mapping[str, Any]:
        return {name: parameter.default for name, parameter in cls.declared.items()}

    @classmethod
    @cache
    def float_numbers(cls) -> tuple[str, ...]:
        """The names of the floats in which the runs of a stack may differ."""
        declared = cls.declared.items()
        return tuple(n for n, each in declared if each.role == Role.NUMBER and each.is_float)

    @classmethod
    @cache
    def schedules(cls) -> Mapping[str, Schedule]:
        """The schedule of each parameter that can have one, by that parameter's name."""
        return {name: each.schedule for name, each in cls.declared.items() if each.schedule}

    @classmethod
    def role(cls, name: str) -> Role:
        """The role of a parameter. A setting that is passed through is a shape, bar a schedule."""
        if name.startswith(SCHEDULE_PREFIX):
            return Role.NUMBER
        return cls.declared[name].role if name in cls.declared else Role.SHAPE

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def changed(self) -> dict[str, Any]:
        """The parameters that differ from their defaults."""
        values = vars(self)
        return {
            name: values[name] for name, usual in self.defaults().items() if values[name] != usual
        }

    def id_values(self) -> dict[str, Any]:
        """The values that a config's id hashes: those that differ from their original defaults."""
        values, released = vars(self), {**self.defaults(), **self.first_defaults}
        return {name: values[name] for name, usual in released.items() if values[name] != usual}

    def shared_values(self) -> dict[str, Any]:
        """All but the per-run numbers: what the runs of a stack must agree on."""
        return {name: each for name, each in vars(self).items() if self.role(name) != Role.NUMBER}

    def replace(self, **changes: Any) -> Self:
        return type(self)(vars(self) | changes)

    @property
    def env_config(self) -> dict[str, Any]:
        return with_prefix(vars(self), ENV_PREFIX)

    @property
    def model_config(self) -> dict[str, Any]:
        """The keywords of a user's module."""
        return with_prefix(vars(self), MODEL_PREFIX)

    @property
    def rllib(self) -> dict[str, Any]:
        return with_prefix(vars(self), RLLIB_PREFIX)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"{name} is read-only; use replace")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.changed()})"


def with_prefix(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries whose names start with `prefix`, without it."""
    return {k.removeprefix(prefix): value for k, value in values.items() if k.startswith(prefix)}


@dataclass(frozen=True)
class Refusal:
    """The reason why a config cannot run, which is then skipped.

    `keys` are the settings involved, with the one to change first. `is_harmless` marks a setting
    that could be trained with, and would only have no effect. `refuses_spec` makes it an error of
    the whole spec, since skipping the config would leave a comparison that nobody asked for.
    """

    keys: tuple[str, ...]
    reason: str
    is_harmless: bool = False
    refuses_spec: bool = False
