"""Finds words in an env's settings that their author probably meant as false, true or null.

In YAML 1.2, `no` and `off` are text. Under `params` each value has a type, which settles what they
mean. An env's setting has none, and converting it would change what an existing id stands for.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from packtune.envs.building.keywords import parameters_of
from packtune.secret_values import variable_of

_MEANT = dict.fromkeys(("no", "off", "false"), "false") | {"none": "null"}


class Doubt(NamedTuple):
    """`is_certain` where the constructor shows that the setting is a flag."""

    name: str
    message: str
    is_certain: bool


def doubts(maker: Callable[..., Any], settings: Mapping[str, Any]) -> Iterator[Doubt]:
    parameters = parameters_of(maker)
    for name, value in settings.items():
        parameter = parameters.get(name)
        kinds = [type(parameter.default), parameter.annotation] if parameter else []
        if str in kinds or "str" in kinds:
            continue
        for word in _words_in(value):
            is_flag = word is value and (bool in kinds or "bool" in kinds)
            meant = _MEANT[word.lower()]
            message = f"'{word}' is text here, which Python takes as true; write {meant}"
            yield Doubt(name, message if is_flag else f"{message} if that is meant", is_flag)


def _words_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list) and not variable_of(value):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _words_in(each)
    elif isinstance(value, str) and value.lower() in _MEANT and value != "none":
        yield value
