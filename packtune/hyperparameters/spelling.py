"""Reads a choice among fixed names in any letter case, so that `ppo` is `PPO` and has its id."""

import typing
import unicodedata
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel


def folded(text: str) -> str:
    """Without what only differs in typing: letter case, full-width letters and outer spaces."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def respelt(value: Any, names: Iterable[Any]) -> Any:
    """The one of `names` that `value` spells. Any other value is returned as it is."""
    known = [name for name in names if isinstance(name, str)]
    if not isinstance(value, str) or value in known:
        return value
    return next((name for name in known if folded(name) == folded(value)), value)


def respelt_as(annotation: Any, value: Any) -> Any:
    """`value`, respelt wherever this type has a `Literal`, also within lists and models."""
    origin, parts = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return respelt(value, parts)
    if origin is list:
        return [respelt_as(parts[0], each) for each in value] if type(value) is list else value
    if origin is Annotated:
        return respelt_as(parts[0], value)
    if origin is None and isinstance(value, dict) and issubclass(annotation, BaseModel):
        kinds = {key: field.annotation for key, field in annotation.model_fields.items()}
        return {key: respelt_as(kinds.get(key, Any), each) for key, each in value.items()}
    for option in () if origin is dict else parts:
        value = respelt_as(option, value)
    return value
