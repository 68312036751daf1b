"""One entry under `params`: a fixed value or a searched form, and the condition on it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from packtune.errors import brief, nearest
from packtune.search_spaces.document import Document, KeyPath
from packtune.search_spaces.parameters import PARAMETERS, Params
from packtune.search_spaces.values import explain

LISTS = ("grid", "choice")
RANGES = ("uniform", "loguniform", "one_minus_loguniform", "int", "logint", "pow2")
FORMS = ("value", *LISTS, *RANGES)
WHOLE_RANGES = ("int", "logint", "pow2")


@dataclass(frozen=True)
class Axis:
    """`values` holds the one value, the options of a list form, or the two ends of a range."""

    form: str
    values: list[Any]
    when: dict[str, Any] = field(default_factory=dict)

    @property
    def searched(self) -> bool:
        return self.form != "value"

    @property
    def sampled(self) -> bool:
        return self.form not in ("value", "grid")

    def at(self, quantile: float) -> Any:
        """The value that a uniform draw from [0, 1) stands for."""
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
            value = round(_geometric(low - 0.5, high + 0.5, quantile))
        else:
            value = low << int(quantile * (high.bit_length() - low.bit_length() + 1))
        return self.tidy(value)

    def tidy(self, value: float) -> float:
        """Six digits, so that a value survives being printed, and another machine's libm."""
        if self.form == "one_minus_loguniform":
            value = round(1 - float(f"{1 - value:.6g}"), 15)
        elif self.form not in WHOLE_RANGES:
            value = float(f"{value:.6g}")
        return min(max(value, self.values[0]), self.values[1])

    def written(self) -> Any:
        """The entry as a spec spells it."""
        body = self.values if self.searched else self.values[0]
        if not self.searched and not self.when and not isinstance(body, dict):
            return body
        return {self.form: body} | ({"when": self.when} if self.when else {})


def _geometric(low: float, high: float, quantile: float) -> float:
    return math.exp(math.log(low) + quantile * (math.log(high) - math.log(low)))


def matches(conditions: Mapping[str, Any], params: Params) -> bool:
    """Whether every named parameter is one of its listed values, or within its bounds."""
    return all(_fits(params.get(name), wanted) for name, wanted in conditions.items())


def _fits(value: Any, wanted: Any) -> bool:
    if isinstance(wanted, list):
        return value in wanted
    low, high = wanted.get("min", -math.inf), wanted.get("max", math.inf)
    return isinstance(value, int | float) and low <= value <= high


class Refused(Exception):
    """The entry is faulty, and the document has the complaint."""


def checked(document: Document, path: KeyPath, name: str, value: Any) -> Any:
    """`value` in the type of parameter `name`."""
    if name not in PARAMETERS:
        return value
    try:
        return PARAMETERS[name].adapter.validate_python(value)
    except ValidationError as error:
        hint = ""
        if isinstance(value, list) and path[-1] == name and not takes_lists(name):
            hint = " (to search it, write {grid: [...]})"
        for where, message in explain(error):
            document.complain((*path, *where), message + hint)
        raise Refused from None


def takes_lists(name: str) -> bool:
    defaults = PARAMETERS[name].defaults.values() if name in PARAMETERS else ()
    return any(isinstance(default, list) for default in defaults)


def read_axis(document: Document, path: KeyPath, name: str, entry: Any) -> Axis:
    """Validate an entry's form and values. Its `when` is left as written."""
    if not isinstance(entry, dict):
        return Axis("value", [checked(document, path, name, entry)])
    forms = [key for key in entry if key != "when"]
    unknown = [key for key in forms if key not in FORMS]
    for key in unknown:
        document.complain((*path, key), f"unknown form; {nearest(key, (*FORMS, 'when'))}")
    if not unknown and len(forms) != 1:
        document.complain(path, f"expected exactly one of {', '.join(FORMS)}")
    if unknown or len(forms) != 1:
        raise Refused
    form, when = forms[0], entry.get("when", {})
    body, path = entry[form], (*path, form)
    if form == "value":
        return Axis(form, [checked(document, path, name, body)], when)
    if not isinstance(body, list) or not body or (form in RANGES and len(body) != 2):
        expected = "[low, high]" if form in RANGES else "a list of at least one value"
        document.complain(path, f"expected {expected}; found {brief(body)}")
        raise Refused
    values = checked_each(document, path, name, body)
    if form in LISTS:
        return Axis(form, list({repr(value): value for value in values}.values()), when)
    if fault := _range_fault(form, name, *values):
        document.complain(path, f"{fault}; found {brief(body)}")
        raise Refused
    return Axis(form, [int(end) if form in WHOLE_RANGES else end for end in values], when)


def checked_each(document: Document, path: KeyPath, name: str, values: list[Any]) -> list[Any]:
    good = []
    for index, value in enumerate(values):
        try:
            good.append(checked(document, (*path, index), name, value))
        except Refused:
            continue
    if len(good) < len(values):
        raise Refused
    return good


def _range_fault(form: str, name: str, low: Any, high: Any) -> str | None:
    if not all(type(end) in (int, float) and abs(end) < 1e300 for end in (low, high)):
        return "a range needs two numbers"
    if low > high:
        return "the low end comes first"
    if form in WHOLE_RANGES and (low % 1 or high % 1):
        return f"{form} needs whole numbers"
    if form not in WHOLE_RANGES and name in PARAMETERS and isinstance(low, int):
        return f"{name} is a whole number, so use {', '.join(WHOLE_RANGES)}"
    if form in ("loguniform", "logint", "pow2") and low <= 0:
        return f"{form} needs ends above 0"
    if form == "one_minus_loguniform" and high >= 1:
        return f"{form} needs ends below 1"
    if form == "pow2" and (int(low).bit_count(), int(high).bit_count()) != (1, 1):
        return "pow2 needs powers of two"
    return None
