"""Places configs in a unit cube, so that a model can tell which are close."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from packtune.search_spaces.schema.axes import LISTS, Axis


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_ordered(axis: Axis) -> bool:
    """Whether an axis has lower and higher values, unlike a choice of names."""
    return all(map(_is_number, axis.values))


def _as_in_a_spec(value: Any) -> Any:
    return list(map(_as_in_a_spec, value)) if isinstance(value, tuple) else value


class Coordinates:
    """Converts between searched values and positions, which have a number for each axis.

    A position is from 0 to 1 on the axis's own scale, and a list of numbers is sorted for it. Of
    the positions on an axis that is not `ordered`, it matters only whether they are equal.
    """

    def __init__(self, axes: Mapping[str, Axis]) -> None:
        self.axes = {
            name: replace(axis, form="choice", values=_options(axis))
            if axis.form in LISTS
            else axis
            for name, axis in sorted(axes.items())
        }
        self.ordered = np.array([is_ordered(axis) for axis in self.axes.values()], bool)

    def positions(self, configs: Iterable[Mapping[str, Any]]) -> np.ndarray:
        """[configs, axes]. A value that is missing, or is not of its axis, lies in the middle."""
        axes = self.axes.items()
        rows = [[_position(axis, each.get(name)) for name, axis in axes] for each in configs]
        return np.array(rows, float).reshape(len(rows), len(axes))

    def values(self, position: np.ndarray) -> dict[str, Any]:
        within = np.clip(position, 0, 1 - 1e-9).tolist()
        return {
            name: axis.at(at) for (name, axis), at in zip(self.axes.items(), within, strict=True)
        }


def _options(axis: Axis) -> list[Any]:
    return sorted(axis.values) if is_ordered(axis) else axis.values


def _position(axis: Axis, value: Any) -> float:
    value = _as_in_a_spec(value)
    return axis.quantile(value) if axis.holds(value) else 0.5
