"""Turns an entry of a W&B sweep's `parameters` into one of a spec's `params`."""

import math
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

from packtune.errors import BadInput, not_one_of
from packtune.interop.importing.draft import Draft, number

_QUANTILES, _MOST_OPTIONS = 21, 200
_RANGES = ("uniform", "log_uniform", "log_uniform_values")
_KINDS = (
    *("constant", "categorical", "categorical_w_probabilities", "int_uniform"),
    *("inv_log_uniform", "inv_log_uniform_values"),
    *(q + each for each in (*_RANGES, "normal", "log_normal", "beta") for q in ("", "q_")),
)


def axis_for(key: str, written: dict[str, Any], is_grid: bool, draft: Draft) -> Any:
    entry = dict(written)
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
    """Takes from `entry` what it uses."""
    kind = entry.pop("distribution", None)
    if kind not in (None, *_KINDS):
        raise BadInput(f"{key}.distribution: {not_one_of(kind, _KINDS)}")
    if "value" in entry:
        value = entry.pop("value")
        return {"value": value} if isinstance(value, dict) else value
    if "values" in entry or kind in _KINDS[:3]:
        return {listed: entry.pop("values")}

    def take(name: str, *default: float) -> float:
        return number(f"{key}.{name}", entry.pop(name, *default))

    if kind is None:
        is_whole = all(type(entry.get(end)) is int for end in ("min", "max"))
        kind = "int_uniform" if is_whole else "uniform"
    step = take("q", 1) if kind.startswith("q_") else 1 if kind == "int_uniform" else None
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
    first, last = round(low / step), round(high / step)
    if step == 1 and listed == "choice":
        return {"int": [first, last]} if kind == "uniform" else {"logint": [max(first, 1), last]}
    if kind == "uniform" and last - first < (_MOST_OPTIONS if listed == "choice" else 10_000):
        return {listed: [_tidy(count * step) for count in range(first, last + 1)]}

    def at(part: float) -> float:
        return low + part * (high - low) if kind == "uniform" else low * (high / low) ** part

    return {listed: _quantiles(key, f"q_{kind}", at, step, draft)}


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
