"""Turns an entry of a W&B sweep's `parameters` into one of a spec's `params`."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

from packtune.errors import BadInput
from packtune.interop.importing.draft import Draft, number, one_of, with_numbers

_QUANTILES, _MOST_OPTIONS, _MOST_POINTS = 21, 200, 5000
_RANGES = ("uniform", "log_uniform", "log_uniform_values")
_KINDS = (
    *("constant", "categorical", "categorical_w_probabilities", "int_uniform"),
    *("inv_log_uniform", "inv_log_uniform_values"),
    *(q + each for each in (*_RANGES, "normal", "log_normal", "beta") for q in ("", "q_")),
)


def axis_for(key: str, written: dict[str, Any], is_grid: bool, draft: Draft) -> Any:
    entry = with_numbers(written, but=("value", "values"))
    try:
        axis = _axis(key, entry, "grid" if is_grid else "choice", draft)
    except KeyError as missing:
        raise BadInput(f"{key}: it needs {missing}") from None
    except (OverflowError, ValueError, ZeroDivisionError) as error:
        if isinstance(error, BadInput):
            raise
        raise BadInput(f"{key}: its numbers do not suit its distribution ({error})") from None
    for name, value in entry.items():
        draft.left_out(f"{key}.{name}", value)
    return axis


def _axis(key: str, entry: dict[str, Any], listed: str, draft: Draft) -> Any:
    """Translate one W&B parameter, popping from `entry` each key that is used."""
    kind = entry.pop("distribution", None)
    kind = None if kind is None else one_of(f"{key}.distribution", kind, _KINDS)
    if "value" in entry:
        value = _as_sent(entry.pop("value"))
        return {"value": value} if isinstance(value, dict) else value
    if "values" in entry or kind in _KINDS[:3]:
        return {listed: _as_sent(entry.pop("values"))}

    def take(name: str, *default: float) -> float:
        return number(f"{key}.{name}", entry.pop(name, *default))

    if kind is None:
        is_whole = all(type(entry.get(end)) is int for end in ("min", "max"))
        kind = "int_uniform" if is_whole else "uniform"
    step = take("q", 1) if kind.startswith("q_") else 1 if kind == "int_uniform" else None
    if step is not None and step <= 0:
        raise ValueError("q must be above 0")
    if step and listed == "grid" and kind in ("q_uniform", "int_uniform"):
        return {listed: _grid(key, take("min"), take("max") + (kind == "int_uniform"), step, draft)}
    kind = kind.removeprefix("q_").removeprefix("int_")
    if "uniform" not in kind:
        return {listed: _quantiles(key, kind, _inverse_cdf(kind, take), step, draft)}
    low, high = take("min"), take("max")
    if kind in ("log_uniform", "inv_log_uniform"):
        # These give the logarithms of the ends, or of their inverses.
        sign = -1 if kind.startswith("inv") else 1
        low, high = sorted(_tidy(math.exp(sign * end)) for end in (low, high))
    if step is None:
        return {"uniform" if kind == "uniform" else "loguniform": [float(low), float(high)]}
    # A draw is rounded to the nearest multiple. One that only an end itself leads to never comes.
    first = math.floor(round(low / step, 9) + 0.5)
    last = max(math.ceil(round(high / step, 9) - 0.5), first)
    if low > high:
        raise ValueError("min is above max")
    if step == 1 and listed == "choice":
        return {"int": [first, last]} if kind == "uniform" else {"logint": [max(first, 1), last]}
    if kind == "uniform" and last - first < _MOST_OPTIONS:
        return {listed: [_multiple(count * step) for count in range(first, last + 1)]}

    def at(part: float) -> float:
        return low + part * (high - low) if kind == "uniform" else low * (high / low) ** part

    return {listed: _quantiles(key, f"q_{kind}", at, step, draft)}


def _as_sent(value: Any) -> Any:
    """Turn whole floats, such as 1e6, into integers, as W&B's server does."""
    if isinstance(value, dict):
        return {key: _as_sent(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_sent, value))
    is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 1e16
    return int(value) if is_whole else value


def _grid(key: str, start: float, stop: float, step: float, draft: Draft) -> list[float]:
    """List the values of W&B's grid over a range, which is `numpy.arange(start, stop, step)`."""
    count = math.ceil((stop - start) / step)
    if count < 1:
        raise ValueError("max must be above min")
    if count <= _MOST_POINTS:
        return [_multiple(start + index * step) for index in range(count)]
    draft.gap(key, f"its grid of {count:,} values is thinned to {_QUANTILES}")
    kept = (part * (count - 1) // (_QUANTILES - 1) for part in range(_QUANTILES))
    return [_multiple(start + index * step) for index in kept]


def _multiple(value: float) -> float:
    """Remove the rounding error from a multiple of a step, such as 3 * 0.1."""
    return value if isinstance(value, int) else _as_sent(round(float(f"{value:.14g}"), 15))


def _inverse_cdf(kind: str, take: Callable[..., float]) -> Callable[[float], float]:
    if kind == "beta":
        from scipy.stats import beta

        return beta(take("a", 1), take("b", 1)).ppf
    normal = NormalDist(take("mu", 0), take("sigma", 1))
    return normal.inv_cdf if kind == "normal" else lambda part: math.exp(normal.inv_cdf(part))


def _quantiles(
    key: str, kind: str, at: Callable[[float], float], step: float | None, draft: Draft
) -> list[float]:
    drawn = (float(at((index + 0.5) / _QUANTILES)) for index in range(_QUANTILES))
    values = list(dict.fromkeys(_tidy(round(x / step) * step if step else x) for x in drawn))
    draft.gap(key, f"there is no {kind}, so it is one of {len(values)} of its quantiles")
    return values


def _tidy(value: float) -> float:
    return value if isinstance(value, int) else float(f"{value:.6g}")
