"""Compares an `env_config` with the keywords of its constructor, to find and explain mistakes.

Where the two do not fit, either the env is in RLlib's form, and its first argument takes all
settings as one dict, or a setting is misspelt or missing.
"""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from inspect import Parameter
from types import CodeType
from typing import Any, NamedTuple, is_typeddict

from packtune.errors import BadInput, closest, flow_yaml, place_of_definition
from packtune.secret_values import variable_of

NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
_DICT_NAME = re.compile(
    r"(?i)(.*_|env)?(config(uration)?|conf|cfg|settings|options|opts|param(eter)?s|context|ctx)"
)
_DICT_TYPE = re.compile(r"(?i)dict|mapping|EnvContext|EnvConfig")
_MEANT = dict.fromkeys(("no", "off", "false"), "false") | {"none": "null"}


def parameters_of(maker: Callable[..., Any]) -> Mapping[str, Parameter]:
    """A function's parameters, or those of a class's `__init__`. Empty if they cannot be read."""
    try:
        if isinstance(maker, type) and inspect.isfunction(maker.__init__):  # type: ignore[misc]
            own = list(inspect.signature(maker.__init__).parameters.values())[1:]  # type: ignore[misc]
            return {each.name: each for each in own}
        return inspect.signature(maker).parameters
    except (TypeError, ValueError):
        return {}


class Misfit:
    """Why a constructor refuses `settings` as keywords: some are unknown to it, or it needs more.

    False if neither is so. `preset` has the keywords that Gymnasium adds for a registered id.
    """

    def __init__(
        self, maker: Callable[..., Any], settings: Mapping[str, Any], preset: Mapping[str, Any]
    ) -> None:
        self._maker = _receiver(maker)
        parameters = parameters_of(self._maker).values()
        self._named = [each.name for each in parameters if each.kind in NAMED]
        self.unnamed = [name for name in settings if name not in {*self._named, *preset}]
        """The settings that have no argument of their own."""
        self._open = [
            each
            for each in parameters
            if each.kind in NAMED and each.name not in {*settings, *preset}
        ]
        self._missing = [each.name for each in self._open if each.default is Parameter.empty]
        self._takes_any = not parameters or any(p.kind == p.VAR_KEYWORD for p in parameters)

    def __bool__(self) -> bool:
        return bool(self._missing or (self.unnamed and not self._takes_any))

    def dict_argument(self, written: Mapping[str, Any]) -> str:
        """The argument that takes the `unnamed` settings as a dict.

        Raises BadInput unless there clearly is one. The message proposes an `env_config`, made from
        the settings as they were `written`, with no secret resolved.
        """
        first, misspelt = self._candidate(), self._misspelt()
        if first and self._looks_up_the_settings():
            return first.name
        if first and self._is_declared_as_dict(first) and not misspelt:
            return first.name
        raise BadInput(self._advice(written, first, misspelt))

    def _candidate(self) -> Parameter | None:
        """The constructor's first argument, if it is unfilled and might take a dict."""
        first = next((each for each in self._open if each.name == self._named[0]), None)
        if not first or set(self._missing) - {first.name}:
            return None
        is_plain = re.match(r"(<class ')?(int|float|bool|str|list|tuple)\b", str(first.annotation))
        default = first.default
        may_be_dict = default is Parameter.empty or default is None or isinstance(default, Mapping)
        return first if may_be_dict and not is_plain else None

    def _is_declared_as_dict(self, argument: Parameter) -> bool:
        return bool(
            _DICT_NAME.fullmatch(argument.name)
            or _DICT_TYPE.search(str(argument.annotation))
            or is_typeddict(argument.annotation)
            or isinstance(argument.default, Mapping)
            or (argument.name == "_" and not self.unnamed)
        )

    def _looks_up_the_settings(self) -> bool:
        """Whether the constructor spells out each unnamed setting, as `cfg["size"]` does."""
        code = getattr(_function_of(self._maker), "__code__", None)
        return bool(code and self.unnamed) and set(self.unnamed) <= set(_texts_in(code))

    def _misspelt(self) -> dict[str, str]:
        """For each unknown setting that looks like a typo, the argument that was probably meant."""
        names = [each.name for each in self._open]
        found = {name: closest(name, names, cutoff=0.75) for name in self.unnamed}
        return {name: meant for name, meant in found.items() if meant}

    def _advice(
        self, written: Mapping[str, Any], first: Parameter | None, misspelt: dict[str, str]
    ) -> str:
        missing = [name for name in self._missing if name not in misspelt.values()]
        unknown = [] if self._takes_any else [n for n in self.unnamed if n not in misspelt]
        lone = missing or ([first.name] if first and not misspelt else [])
        if len(unknown) == len(lone) == 1:
            misspelt, missing, unknown = misspelt | {unknown[0]: lone[0]}, [], []
        as_keywords = {
            misspelt.get(name, name): value
            for name, value in written.items()
            if name not in unknown
        } | dict.fromkeys(missing, "VALUE")
        names = ", ".join(map(repr, [*misspelt, *unknown] or missing))
        how = "got an unexpected keyword argument" if misspelt or unknown else "needs"
        fault = (
            f"the env's constructor{place_of_definition(self._maker)} {how} {names}; it takes "
            f"{', '.join(self._named) or 'none'}."
        )
        if not first:
            return f"{fault} Write `{_line(as_keywords)}`"
        own = {name: value for name, value in written.items() if name not in self.unnamed}
        as_dict = {first.name: {n: value for n, value in written.items() if n not in own}} | own
        return (
            f"{fault} If each setting is a keyword, write `{_line(as_keywords)}`. If {first.name} "
            f"takes them as one dict, as in RLlib, rename it to env_config, or write "
            f"`{_line(as_dict)}`"
        )


def _receiver(maker: Callable[..., Any]) -> Callable[..., Any]:
    """The class that really takes the keywords: a base, if `maker` only passes `**kwargs` on."""
    for kind in maker.__mro__ if isinstance(maker, type) else ():
        if any(each.kind in NAMED for each in parameters_of(kind).values()):
            return kind
        if not parameters_of(kind):
            break
    return maker


def _function_of(maker: Callable[..., Any]) -> Callable[..., Any]:
    return inspect.unwrap(maker.__init__ if isinstance(maker, type) else maker)  # type: ignore[misc]


def _texts_in(code: Any) -> Iterator[str]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _texts_in(constant)
        elif isinstance(constant, str):
            yield constant


def _line(settings: dict[str, Any]) -> str:
    return f"env_config: {flow_yaml(settings)}"


class Doubt(NamedTuple):
    """A setting that is probably mistyped. `is_certain` if the constructor declares it a bool."""

    name: str
    message: str
    is_certain: bool


def doubts(maker: Callable[..., Any], settings: Mapping[str, Any]) -> Iterator[Doubt]:
    """Find words in an env's or a wrapper's settings that were probably meant as false or null.

    In YAML 1.2, `no` and `off` are text. A value under `params` has a type, which settles what
    they mean. An env's setting has none, and converting it would change stored ids.
    """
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
