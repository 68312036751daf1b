"""Validates one entry under a spec's `params`, and builds its `Axis`."""

import contextlib
import math
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from packtune.errors import short_repr, suggestion
from packtune.hyperparameters.parameter import Parameter
from packtune.search_spaces.reading.document import Document, InvalidEntry, KeyPath, explain
from packtune.search_spaces.reading.other_tools import our_form
from packtune.search_spaces.schema.axes import FORMS, LISTS, RANGES, WHOLE_RANGES, Axis
from packtune.secret_values import FROM_ENV, variable_of


@dataclass(frozen=True)
class AxisReader:
    """Validates a spec's entry for one parameter, and builds its `Axis`.

    A setting that is passed through to the env or to RLlib has no `parameter`, and takes any value.
    """

    document: Document
    name: str
    parameter: Parameter | None

    @property
    def takes_lists(self) -> bool:
        """Whether a single value of this parameter is itself a list, such as layer widths."""
        return self.parameter is not None and isinstance(self.parameter.default, list)

    def axis(self, path: KeyPath, entry: Any) -> Axis:
        """Read an entry's form and values. Its `when` is left as written."""
        if not isinstance(entry, dict):
            return Axis("value", [self.value(path, entry)])
        if FROM_ENV in entry:
            reference = {key: each for key, each in entry.items() if key != "when"}
            return Axis("value", [self.value(path, reference)], entry.get("when", {}))
        form, when = self._form(path, entry), entry.get("when", {})
        body, path = entry[form], (*path, form)
        if form == "value":
            return Axis(form, [self.value(path, body)], when)
        if not isinstance(body, list) or not body or (form in RANGES and len(body) != 2):
            expected = "[low, high]" if form in RANGES else "a list of at least one value"
            raise self.document.invalid(path, f"expected {expected}; found {short_repr(body)}")
        values = self.values(path, body)
        if form in LISTS:
            return Axis(form, list({repr(value): value for value in values}.values()), when)
        if fault := _range_fault(form, self.name if self.parameter else None, *values):
            raise self.document.invalid(path, f"{fault}; found {short_repr(body)}")
        ends = [int(end) if form in WHOLE_RANGES else end for end in values]
        if (multiple := entry.get("multiple_of")) is None:
            return Axis(form, ends, when)
        if fault := _multiple_fault(form, ends, multiple):
            raise self.document.invalid((*path[:-1], "multiple_of"), fault)
        return Axis(form, ends, when, int(multiple) if form in WHOLE_RANGES else multiple)

    def values(self, path: KeyPath, written: list[Any]) -> list[Any]:
        """Convert each value to the parameter's type. Reports every invalid one, then raises."""
        good = []
        for index, value in enumerate(written):
            with contextlib.suppress(InvalidEntry):
                good.append(self.value((*path, index), value))
        if len(good) < len(written):
            raise InvalidEntry
        return good

    def _form(self, path: KeyPath, entry: dict[str, Any]) -> str:
        forms = [key for key in entry if key not in ("when", "multiple_of")]
        unknown = [key for key in forms if key not in FORMS]
        if unknown and (advice := our_form(entry)):
            raise self.document.invalid(path, f"unknown form; {advice}")
        for key in unknown:
            hint = suggestion(key, (*FORMS, "when", "multiple_of"))
            self.document.add_problem((*path, key), f"unknown form; {hint}")
        if not unknown and len(forms) != 1:
            self.document.add_problem(path, f"expected exactly one of {', '.join(FORMS)}")
        if unknown or len(forms) != 1:
            raise InvalidEntry
        if "multiple_of" in entry and forms[0] not in ("loguniform", "logint"):
            advice = "is for loguniform and logint; list evenly spaced values under choice"
            raise self.document.invalid((*path, "multiple_of"), advice)
        return forms[0]

    def value(self, path: KeyPath, value: Any) -> Any:
        if self.parameter and variable_of(value):
            reason = "decides what is learnt or reserved, so it cannot come from the environment"
            raise self.document.invalid(path, reason)
        try:
            return self.parameter.validated(value) if self.parameter else value
        except ValidationError as error:
            bare_list = isinstance(value, list) and path[-1] == self.name and not self.takes_lists
            hint = " (to search it, write {grid: [...]})" if bare_list else ""
            self.document.add_problems((at, message + hint) for at, message in explain(error, path))
            raise InvalidEntry from None


def _range_fault(form: str, parameter: str | None, low: Any, high: Any) -> str | None:
    if not all(type(end) in (int, float) and abs(end) < 1e300 for end in (low, high)):
        return "a range needs two numbers"
    if low > high:
        return "the low end comes first"
    if form in WHOLE_RANGES and (low % 1 or high % 1):
        return f"{form} needs whole numbers"
    if form not in WHOLE_RANGES and parameter and isinstance(low, int):
        return f"{parameter} is a whole number, so use {', '.join(WHOLE_RANGES)}"
    if form in ("loguniform", "logint", "pow2") and low <= 0:
        return f"{form} needs ends above 0"
    if form == "one_minus_loguniform" and high >= 1:
        return f"{form} needs ends below 1"
    if form == "pow2" and (int(low).bit_count(), int(high).bit_count()) != (1, 1):
        return "pow2 needs powers of two"
    return None


def _multiple_fault(form: str, ends: list[float], multiple: Any) -> str | None:
    if type(multiple) not in (int, float) or not 0 < ends[1] * 1e-15 < multiple <= ends[0]:
        return f"expected a number above 0 and at most the low end; found {short_repr(multiple)}"
    if form in WHOLE_RANGES and multiple % 1:
        return f"{form} needs a whole number"
    if not all(math.isclose(end / multiple, round(end / multiple)) for end in ends):
        return f"both ends of the range must be multiples of {multiple}"
    return None
