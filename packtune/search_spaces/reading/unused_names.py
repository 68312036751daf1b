"""Finds what a user's subclass of `packtune.PPO` or its like sets, and nothing would ever read."""

import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any

from packtune.errors import BadInput, closest
from packtune.hyperparameters.subclassing import LOSS_METHODS
from packtune.search_spaces.own_algorithms import OwnAlgorithm
from packtune.search_spaces.reading.other_tools import OUR_PARAMETERS, parameter_in

_CLOSE = 0.8


def require_effect(kind: type[OwnAlgorithm]) -> None:
    """Raise BadInput for a misnamed default or loss, and for parameters that no loss reads."""
    ours = [each for each in kind.__mro__[1:] if each.__module__.startswith("packtune.")]
    bodies = [vars(each) for each in kind.__mro__[1:-1] if each not in ours]
    written = {name: each for body in reversed(bodies) for name, each in body.items()}
    read = _names_read(each for body in bodies for each in body.values())
    known = {*kind.declared, *LOSS_METHODS}.union(*map(vars, ours))
    for name, value in written.items():
        if name.startswith("__") or name in known or name in read:
            continue
        meant = _meant(name, value, kind)
        # With `LR = 1e-5` and then `lr = LR`, the constant has its effect.
        if meant and parameter_in(meant) not in written:
            raise BadInput(f"nothing uses its {name}; packtune calls it {meant}")
    declaration = kind.declaration
    if declaration.parameters and not declaration.losses:
        losses = " or ".join(name for name in LOSS_METHODS if hasattr(kind, name))
        raise BadInput(
            f"it declares {', '.join(declaration.parameters)} but overrides no loss, so that "
            f"would have no effect; define {losses}"
        )


def _meant(name: str, value: Any, kind: type[OwnAlgorithm]) -> str | None:
    """The parameter or the loss that a name was probably meant to be."""
    if inspect.isfunction(value):
        losses = [each for each in LOSS_METHODS if hasattr(kind, each)]
        is_only_loss = "loss" in name.lower() and not kind.declaration.losses
        if loss := closest(name, losses, 0 if is_only_loss else _CLOSE):
            return loss
    advice = OUR_PARAMETERS.get(name.lower())
    if advice and parameter_in(advice) in kind.declared:
        return advice
    return closest(name, kind.declared, _CLOSE)


def _names_read(members: Iterable[Any]) -> set[str]:
    """The names and texts in a class's methods, and in the user's functions that those name."""
    names: set[str] = set()
    waiting, seen = list(members), set()
    while waiting:
        member = waiting.pop()
        if not isinstance(member, FunctionType):
            inner = (getattr(member, each, None) for each in ("fget", "func", "__wrapped__"))
            waiting += filter(inspect.isfunction, inner)
        elif member not in seen:
            seen.add(member)
            names |= (own := set(_words(member.__code__)))
            named = [*map(member.__globals__.get, own), getattr(member, "__wrapped__", None)]
            waiting += filter(inspect.isfunction, named)
    return names


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for each in code.co_consts:
        if isinstance(each, CodeType):
            yield from _words(each)
        elif isinstance(each, str):
            yield each
