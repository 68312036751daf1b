"""`Axis`: one entry under a spec's `params`, and how values are drawn from it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

LISTS = ("grid", "choice")
RANGES = ("uniform", "loguniform", "one_minus_loguniform", "int", "logint", "pow2")
FORMS = ("value", *LISTS, *RANGES)
WHOLE_RANGES = ("int", "logint", "pow2")


@dataclass(frozen=True)
class Axis:
    """One entry under `params`: a fixed value, or the options or range to search.

    `form` is one of `FORMS`. `values` holds the one value, the options of a list form, or the two
    ends of a range. The entry applies only where the conditions in `when` hold. A logarithmic
    range with `multiple_of` gives only multiples of that.
    """

    form: str
    values: list[Any]
    when: dict[str, Any] = field(default_factory=dict)
    multiple_of: float | None = None

    @property
    def searched(self) -> bool:
        return self.form != "value"

    @property
    def sampled(self) -> bool:
        """Whether values are drawn by a sampler, as opposed to fixed or enumerated in a grid."""
        return self.form not in ("value", "grid")

    @property
    def is_ordered(self) -> bool:
        """Whether it has lower and higher values, unlike a choice of names."""
        return all(map(_is_number, self.values))

    def at(self, quantile: float) -> Any:
        """Map a uniform draw from [0, 1) to a value of this sampled axis."""
        if self.form == "choice":
            return self.values[int(quantile * len(self.values))]
        low, high = self.values
        if self.form == "uniform":
            value = low + quantile * (high - low)
        elif self.form == "loguniform":
            value = _geometric(low, high, quantile)
        elif self.form == "one_minus_loguniform":
            value = 1 - _geometric(1 - low, 1 - high, quantile)
        elif self.form == "int":
            value = low + int(quantile * (high - low + 1))
        elif self.form == "logint":
            half = (self.multiple_of or 1) / 2
            value = round(_geometric(low - half, high + half, quantile))
        else:
            value = low << int(quantile * (high.bit_length() - low.bit_length() + 1))
        return self.tidy(value)

    def quantile(self, value: Any) -> float:
        """Map a value back to its position in [0, 1]: the inverse of `at`.

        A value that a stretch of positions gives has the middle of that stretch.
        """
        if self.form in LISTS:
            return (self.values.index(value) + 0.5) / len(self.values)
        low, high = self.values
        if self.form == "pow2":
            value, low, high = map(math.log2, (value, low, high))
        if self.form in WHOLE_RANGES:
            half = (self.multiple_of or 1) / 2
            low, high = low - half, high + half
        if self.form == "one_minus_loguniform":
            value, low, high = 1 - value, 1 - low, 1 - high
        if self.form in ("loguniform", "one_minus_loguniform", "logint"):
            value, low, high = map(math.log, (value, low, high))
        return (value - low) / (high - low) if high != low else 0.5

    def holds(self, value: Any) -> bool:
        """Whether a value is one of its options, or a number within its range."""
        if self.form not in RANGES:
            return value in self.values
        return _is_number(value) and self.values[0] <= value <= self.values[1]

    def nearest(self, value: Any) -> Any:
        """The value of this axis that is most like another, or its middle if none is."""
        if self.form in LISTS and self.holds(value):
            return self.values[self.values.index(value)]
        if not (self.is_ordered and _is_number(value)):
            return self.at(0.5) if self.sampled else self.values[0]
        if self.form in LISTS:
            return min(self.values, key=lambda option: abs(option - value))
        within = min(max(value, self.values[0]), self.values[1])
        is_stepped = self.form in WHOLE_RANGES or self.multiple_of
        return self.at(min(self.quantile(within), 1 - 1e-9)) if is_stepped else float(within)

    def tidy(self, value: float) -> float:
        """Round a sampled value to six significant digits or `multiple_of`, and clamp it.

        Rounded, it stays the same when it is printed, or computed by another machine's libm.
        """
        if self.multiple_of:
            value = round(value / self.multiple_of) * self.multiple_of
            value = value if self.form in WHOLE_RANGES else float(f"{value:.15g}")
        elif self.form == "one_minus_loguniform":
            value = round(1 - float(f"{1 - value:.6g}"), 15)
        elif self.form not in WHOLE_RANGES:
            value = float(f"{value:.6g}")
        return min(max(value, self.values[0]), self.values[1])

    def written(self) -> Any:
        """The entry as plain data, as it would be written in a spec."""
        body = self.values if self.searched else self.values[0]
        if not self.searched and not self.when and not isinstance(body, dict):
            return body
        multiple = {"multiple_of": self.multiple_of} if self.multiple_of else {}
        return {self.form: body} | multiple | ({"when": self.when} if self.when else {})


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def _geometric(low: float, high: float, quantile: float) -> float:
    return math.exp(math.log(low) + quantile * (math.log(high) - math.log(low)))


def matches(conditions: Mapping[str, Any], values: Mapping[str, Any]) -> bool:
    """Whether `values` meets the conditions of a `when` or `exclude` entry.

    Every named parameter must be one of its listed values, or within its bounds.
    """
    return all(_meets_condition(values.get(name), wanted) for name, wanted in conditions.items())


def _meets_condition(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return value in wanted
    low, high = wanted.get("min", -math.inf), wanted.get("max", math.inf)
    return isinstance(value, int | float) and low <= value <= high
