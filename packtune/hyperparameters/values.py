"""The types of a spec's values: which spellings each accepts, and what its errors say."""

import math
import re
import typing
import unicodedata
from collections.abc import Iterable
from fractions import Fraction
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PlainValidator

KIB, MIB, GIB = 2**10, 2**20, 2**30
LARGE_CNNS = ("nature_cnn", "impala_cnn")
CNNS = ("small_cnn", *LARGE_CNNS)
_UNITS = {"b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": KIB, "mib": MIB, "gib": GIB, "tib": 2**40, "mi": MIB, "gi": GIB}
_FLAG_WORDS = {"yes": True, "on": True, "true": True, "no": False, "off": False, "false": False}
_NUMBER = re.compile(r"[-+]?(\d+(_\d+)*\.?\d*|\.\d+)([eE][-+]?\d{1,3})?")


def folded(text: str) -> str:
    """Normalise text for comparing: drop letter case, full-width forms and outer spaces."""
    return unicodedata.normalize("NFKC", text).strip().casefold()


def respelt(value: Any, names: Iterable[Any]) -> Any:
    """Correct a value's spelling to one of `names`, as `ppo` to `PPO`. Others stay unchanged."""
    known = [name for name in names if isinstance(name, str)]
    if not isinstance(value, str) or value in known:
        return value
    return next((name for name in known if folded(name) == folded(value)), value)


def respelt_as(annotation: Any, value: Any) -> Any:
    """Apply `respelt` wherever a type has a `Literal`, also within lists and models."""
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


def from_number_text(value: Any) -> Any:
    """Convert a quoted number, such as '1e-4', to a float. Other values stay unchanged."""
    if isinstance(value, str) and _NUMBER.fullmatch(value.strip()):
        return float(value)
    if isinstance(value, str) and re.fullmatch(r"[-\d., ]+", value):
        raise ValueError("expected a number such as 0.5, 1e-4 or 200_000")
    return value


def _whole(value: Any) -> Any:
    value = from_number_text(value)
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _flag(value: Any) -> Any:
    return _FLAG_WORDS.get(folded(value), value) if isinstance(value, str) else value


def _none_if_off(value: Any) -> Any:
    """Read 'none' and infinity as None, which turns an optional setting off."""
    is_none = isinstance(value, str) and folded(value) == "none"
    return None if is_none or value == math.inf else value


def _share(value: Any) -> float:
    if isinstance(value, str) and (parts := re.fullmatch(r" *(\d+) */ *([1-9]\d*) *", value)):
        return float(Fraction(int(parts[1]), int(parts[2])))
    value = from_number_text(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1024:
        raise ValueError("expected a GPU share: 0, a fraction such as 0.25 or 1/3, or whole cards")
    return float(value)


def _share_or_auto(value: Any) -> float | str:
    return "auto" if respelt(value, ["auto"]) == "auto" else _share(value)


def _flag_or_auto(value: Any) -> bool | str:
    value = respelt(_flag(value), ["auto"])
    if value != "auto" and not isinstance(value, bool):
        raise ValueError("expected true, false or auto")
    return value


def parse_size(value: Any) -> int:
    """Convert a size such as '4GiB' to bytes.

    A bare number is refused: its unit would be a guess.
    """
    parts = re.fullmatch(r" *(\d{1,15}\.?\d*) *([a-z]+) *", str(value).lower())
    if not parts or parts[2] not in _UNITS:
        raise ValueError("expected a size with its unit, such as 512MiB or 4GiB")
    return round(float(parts[1]) * _UNITS[parts[2]])


def format_size(size: float) -> str:
    return f"{size / GIB:.1f} GiB" if size >= GIB else f"{size / MIB:.0f} MiB"


def _size_text(value: Any) -> str:
    parse_size(value)
    return str(value)


def _is_reference(value: Any) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(r".+:.+", value))


def _critic(value: Any) -> str | None:
    if (value := _none_if_off(value)) is None or _is_reference(value):
        return value
    raise ValueError("expected file.py:Class")


def _model(value: Any) -> str:
    names = ("mlp", *CNNS)
    value = respelt(value, names)
    if value in names or _is_reference(value):
        return str(value)
    raise ValueError(f"expected {', '.join(names)} or file.py:Class")


Number = Annotated[
    float, Field(strict=True, allow_inf_nan=False), BeforeValidator(from_number_text)
]
Positive = Annotated[Number, Field(gt=0)]
NonNegative = Annotated[Number, Field(ge=0)]
UnitInterval = Annotated[Number, Field(ge=0, le=1)]
Limit = Annotated[Positive | None, BeforeValidator(_none_if_off)]
Whole = Annotated[int, Field(strict=True, ge=0, lt=2**63), BeforeValidator(_whole)]
Count = Annotated[int, Field(strict=True, ge=1, lt=2**63), BeforeValidator(_whole)]
OptionalCount = Annotated[Count | None, BeforeValidator(_none_if_off)]
OptionalNumber = Annotated[Number | None, BeforeValidator(_none_if_off)]
Model = Annotated[str, PlainValidator(_model)]
Critic = Annotated[str | None, PlainValidator(_critic)]
Flag = Annotated[bool, Field(strict=True), BeforeValidator(_flag)]
FlagOrAuto = Annotated[bool | str, PlainValidator(_flag_or_auto)]
Share = Annotated[float, PlainValidator(_share)]
ShareOrAuto = Annotated[float | str, PlainValidator(_share_or_auto)]
Size = Annotated[str, BeforeValidator(_size_text)]
SmallCount = Annotated[Count, Field(le=1000)]
Width = Annotated[Count, Field(le=65536)]
Widths = Annotated[list[Width], Field(min_length=1, max_length=64)]
Precision = Literal["fp32", "tf32", "bf16-mixed", "fp16-mixed"]
