"""Translates one of Tune's search spaces, or of Optuna's distributions, into a spec's form.

Neither library is imported here. A program that holds one of their objects has imported it.
"""

import math
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

MAX_OPTIONS = 2000
"""A range with a step becomes a list of its values, which may be this long."""


@dataclass(frozen=True)
class PythonSpace:
    """A Tune or Optuna space, translated to `{form: values}`, or a `fault` that says why not."""

    form: str = ""
    values: list[Any] = field(default_factory=list)
    fault: str | None = None
    multiple_of: float | None = None

    def written(self) -> dict[str, Any]:
        multiple = {"multiple_of": self.multiple_of} if self.multiple_of else {}
        return {self.form: self.values} | multiple


def python_space(value: Any) -> PythonSpace | None:
    """Translate a Tune or Optuna space. Returns None for any other value."""
    # What `tune.grid_search` returns. A YAML file's mappings have another type.
    if type(value) is dict and value.keys() == {"grid_search"}:
        options = value["grid_search"]
        if isinstance(options, str) or not isinstance(options, Iterable):
            return PythonSpace(fault="grid_search takes a list of values")
        return PythonSpace("grid", list(options))
    if (tune := sys.modules.get("ray.tune.search.sample")) and isinstance(value, tune.Domain):
        return _from_tune(value, tune)
    optuna = sys.modules.get("optuna.distributions")
    if optuna and isinstance(value, optuna.BaseDistribution):
        return _from_optuna(value, optuna)
    return None


def _from_tune(domain: Any, tune: Any) -> PythonSpace:
    sampler, step = domain.get_sampler(), None
    if isinstance(sampler, tune.Quantized):
        sampler, step = sampler.sampler, sampler.q
    if isinstance(domain, tune.Function):
        return PythonSpace(
            fault="sample_from is code, which a sweep cannot store or repeat. Write a range or "
            "tune.choice([...]); for a value that depends on another, use 'when' or 'exclude'"
        )
    if isinstance(sampler, tune.Normal):
        low, high = (f"{sampler.mean + sign * 2 * sampler.sd:g}" for sign in (-1, 1))
        return PythonSpace(
            fault=f"packtune has no normal distribution. Write tune.uniform({low}, {high}), "
            "which spans two deviations each way"
        )
    if isinstance(domain, tune.Categorical):
        if domain.is_grid():
            return PythonSpace("grid", domain.categories)
        return PythonSpace("choice", domain.categories)
    is_log = isinstance(sampler, tune.LogUniform)
    if not (is_log or isinstance(sampler, tune.Uniform)):
        return _unknown(sampler)
    is_whole, low, high = isinstance(domain, tune.Integer), domain.lower, domain.upper
    if is_whole and step in (None, 1):
        # Tune leaves out the upper end of whole numbers, unless they have a larger step.
        if low >= high:
            return PythonSpace(fault=f"it is empty, since Tune leaves out the upper end, {high}")
        return PythonSpace("logint" if is_log else "int", [low, high - 1])
    if step is None:
        return PythonSpace("loguniform" if is_log else "uniform", [low, high])
    if not (step > 0 and math.isfinite(high - low)):
        return PythonSpace(fault="a range with a step needs finite ends, and a step above 0")
    # Tune's values are the multiples of the step, wherever the range begins.
    first = -(-low // step) * step if is_whole else low
    if first > high:
        return PythonSpace(fault=f"no multiple of its step, {step}, lies between its ends")
    if is_log:
        form, last = ("logint", high // step * step) if is_whole else ("loguniform", high)
        return PythonSpace(form, [first, last], multiple_of=step)
    return _stepped(first, high, step, int if is_whole else float)


def _from_optuna(distribution: Any, optuna: Any) -> PythonSpace:
    if isinstance(distribution, optuna.CategoricalDistribution):
        return PythonSpace("choice", list(distribution.choices))
    is_whole = isinstance(distribution, optuna.IntDistribution)
    if not (is_whole or isinstance(distribution, optuna.FloatDistribution)):
        return _unknown(distribution)
    low, high, step = distribution.low, distribution.high, distribution.step
    if step != (1 if is_whole else None):
        return _stepped(low, high, step, int if is_whole else float)
    form = ("log" if distribution.log else "") + ("int" if is_whole else "uniform")
    return PythonSpace(form, [low, high])


def _stepped(first: float, high: float, step: float, kind: type) -> PythonSpace:
    """A choice of `first`, `first + step` and so on, up to and including `high`."""
    start, end, stride = (Decimal(str(each)) for each in (first, high, step))
    # A step such as 1 / 3 is inexact. It must still reach the end, and give 1.0 and not 0.999...
    count = math.floor((end - start) / stride + Decimal("1e-9")) + 1
    if count > MAX_OPTIONS:
        return PythonSpace(
            fault=f"its step gives {count:,} values, and a range may have at most "
            f"{MAX_OPTIONS:,}. Use a larger step, or none"
        )
    exact = (start + index * stride for index in range(count))
    digits = 12 - stride.adjusted()
    values = [int(each) if kind is int else round(float(each), digits) + 0.0 for each in exact]
    return PythonSpace("choice", values)


def _unknown(kind: Any) -> PythonSpace:
    return PythonSpace(
        fault=f"packtune cannot sample a {type(kind).__name__}. Write a uniform or log-uniform "
        "range, or a choice of values"
    )
