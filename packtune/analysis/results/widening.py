"""Works out the line of a spec that widens a parameter's range, within its own limits."""

import itertools
import json
import math
from collections.abc import Iterator
from dataclasses import replace

from pydantic import ValidationError

from packtune.hyperparameters.own_trainers import ESCAPED
from packtune.search_spaces.schema.axes import LISTS, WHOLE_RANGES, Axis
from packtune.search_spaces.schema.spec import Spec

_LEAST_FACTOR, _MOST_FACTOR = 2, 10


def widened(spec: Spec, name: str, side: int) -> str | None:
    """The entry of `params` with more room above (`side` 1) or below (-1). None at a limit.

    A list gains one option, and a range about half its length.
    """
    axis = spec.params[name]
    *_, inner, edge = sorted(axis.values)[::side]
    steps = _steps(axis, inner if axis.form in LISTS else axis.at(0.5), edge)
    allowed = (x for x in steps if side * (x - edge) > 0 and _is_allowed(spec, name, x))
    if (value := next(allowed, None)) is None:
        return None
    kept = axis.values if axis.form in LISTS else [inner]
    entry = replace(axis, values=sorted([*kept, value])).written()
    body = ", ".join(f"{key}: {json.dumps(x, ensure_ascii=False)}" for key, x in entry.items())
    return f"{name.removeprefix(ESCAPED)}: {{{body}}}"


def _steps(axis: Axis, inner: float, edge: float) -> Iterator[float]:
    """Values as far beyond the edge as `inner` lies within, on each scale that suits the axis."""
    is_whole = axis.form in WHOLE_RANGES or (
        axis.form in LISTS and all(isinstance(each, int) for each in axis.values)
    )
    gaps = [high - low for low, high in itertools.pairwise(sorted(axis.values))]
    is_even = axis.form in LISTS and math.isclose(min(gaps), max(gaps))
    values = []
    if axis.form in ("uniform", "int") or is_even:
        values += [float(f"{2 * edge - inner:.6g}")]
    if min(inner, edge) > 0 and axis.form != "one_minus_loguniform":
        is_near_1 = min(axis.values) >= 0.5 and edge < 1 and axis.form != "loguniform"
        values += [] if is_near_1 else [_scaled(inner, edge)]
    if max(inner, edge) < 1 and axis.form != "loguniform":
        values += [round(1 - _scaled(1 - inner, 1 - edge), 15)]
    # What a full step would pass may itself be allowed.
    for value in (*values, 2 * edge - inner, *sorted([0.0, 1.0], key=lambda x: abs(x - edge))):
        if axis.form == "pow2" and value > 0:
            value = 2 ** round(math.log2(value))
        elif axis.multiple_of:
            value = float(f"{round(value / axis.multiple_of) * axis.multiple_of:.15g}")
        value = round(value) if is_whole else float(f"{value:.12g}")
        if _suits(axis.form, value):
            yield value


def _scaled(inner: float, edge: float) -> float:
    factor = min(max(edge / inner, inner / edge, _LEAST_FACTOR), _MOST_FACTOR)
    value = edge * factor if edge > inner else edge / factor
    return value if value >= 1 and isinstance(edge, int) else float(f"{value:.2g}")


def _suits(form: str, value: float) -> bool:
    if form == "one_minus_loguniform":
        return value < 1
    return value > 0 or form not in ("loguniform", "logint", "pow2")


def _is_allowed(spec: Spec, name: str, value: float) -> bool:
    """Whether a parameter takes this value.

    One that packtune does not declare stays above 0 if it was, and within 1 if it was that too.
    """
    owners = ((spec.class_of(each), spec.names_for(each)) for each in spec.algorithms)
    declared = [
        kind.declared[own]
        for kind, entries in owners
        for own, entry in entries.items()
        if entry == name and own in kind.declared
    ]
    try:
        for parameter in declared:
            parameter.validated(value)
    except ValidationError:
        return False
    low, *_, high = sorted(spec.params[name].values)
    return bool(declared) or low < 0 or 0 < value <= (1 if high <= 1 else math.inf)
