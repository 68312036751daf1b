"""Reads schedules: the spec's key `schedules`, and the entries `schedules.NAME` under `params`."""

import contextlib
from collections.abc import Collection
from typing import Annotated, Any

from pydantic import AfterValidator

from packtune.errors import close_name, suggestion
from packtune.hyperparameters.parameter import Parameter, Role
from packtune.hyperparameters.schedules import Curve, ScheduleSpec, why_unschedulable
from packtune.search_spaces.reading.axis_reader import AxisReader
from packtune.search_spaces.reading.document import Document, InvalidEntry, KeyPath
from packtune.search_spaces.reading.other_tools import ALIASES
from packtune.search_spaces.schema.axes import FORMS
from packtune.search_spaces.schema.spec import Spec


def read_schedules(document: Document, spec: Spec) -> dict[str, Any]:
    """Validate the entries of `spec.schedules`. An invalid one is reported, and left out."""
    schedules = {}
    for name, entry in spec.schedules.items():
        path, name = ("schedules", name), ALIASES.get(name, name)
        with contextlib.suppress(InvalidEntry):
            check_scheduled_name(document, path, name, spec)
            if isinstance(entry, dict) and entry.keys() & {*FORMS, "when"}:
                advice = f"to search it or give it a condition, put schedules.{name} under params"
                raise document.invalid(path, advice)
            reader = schedule_reader(document, name, None)
            if schedule := reader.value(path, entry):
                schedules[name] = schedule
    return schedules


def check_scheduled_name(document: Document, path: KeyPath, name: str, spec: Spec) -> None:
    """Raise InvalidEntry unless any of the spec's algorithms can have a schedule for `name`."""
    kinds = [spec.class_of(each) for each in spec.algorithms]
    if not all(why_unschedulable(kind, name) for kind in kinds):
        return
    if owner := next((kind for kind in kinds if name in kind.declared), None):
        raise document.invalid(path, str(why_unschedulable(owner, name)))
    known = [n for kind in kinds for n in kind.declared if not why_unschedulable(kind, n)]
    hint = close_name(name, known) or f"these can have one: {', '.join(dict.fromkeys(known))}"
    raise document.invalid(path, f"{why_unschedulable(kinds[0], name)}; {hint}")


class _ScheduleReader(AxisReader):
    def value(self, path: KeyPath, value: Any) -> Any:
        self._check_keys(path, value, ScheduleSpec.model_fields)
        for curve in ("cosine", "linear") if isinstance(value, dict) else ():
            self._check_keys((*path, curve), value.get(curve), Curve.model_fields)
        return super().value(path, value)

    def _check_keys(self, path: KeyPath, value: Any, known: Collection[str]) -> None:
        for key in value if isinstance(value, dict) else ():
            if key not in known:
                raise self.document.invalid((*path, key), f"unknown key; {suggestion(key, known)}")


def schedule_reader(document: Document, name: str, steps: int | None) -> AxisReader:
    """A reader that turns schedules into plain data, with `steps` as their default length."""
    written = AfterValidator(lambda schedule: schedule and schedule.written(steps))
    kind = Annotated[ScheduleSpec | None, written]
    return _ScheduleReader(document, name, Parameter(Role.NUMBER, None, "", annotation=kind))


def as_entry(written: Any) -> Any:
    """Give a bare schedule or grouping under `params` the form `value`, which mappings need."""
    if not isinstance(written, dict) or written.keys() & set(FORMS):
        return written
    when = {"when": written["when"]} if "when" in written else {}
    return {"value": {key: each for key, each in written.items() if key != "when"}} | when
