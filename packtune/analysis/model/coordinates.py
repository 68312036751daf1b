"""Places configs in a unit cube, so that a model can tell which are close."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from packtune.search_spaces.schema.axes import LISTS, Axis

_BELOW_1 = 1 - 1e-9


def as_in_a_spec(value: Any) -> Any:
    """Turn a frame's tuples back into lists, and its NaN into None."""
    if isinstance(value, tuple):
        return list(map(as_in_a_spec, value))
    return None if isinstance(value, float) and math.isnan(value) else value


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
        self.ordered = np.array([axis.is_ordered for axis in self.axes.values()], bool)

    def positions(self, configs: Iterable[Mapping[str, Any]]) -> np.ndarray:
        """[configs, axes]. A value that is missing, or is not of its axis, lies in the middle."""
        axes = self.axes.items()
        rows = [[_position(axis, each.get(name)) for name, axis in axes] for each in configs]
        return np.array(rows, float).reshape(len(rows), len(axes))

    def holds(self, values: Mapping[str, Any]) -> bool:
        """Whether a config lies within every range. A parameter that it lacks does not count."""
        given = ((axis, as_in_a_spec(values.get(name))) for name, axis in self.axes.items())
        return all(axis.holds(value) or value is None for axis, value in given)

    def values(self, position: np.ndarray) -> dict[str, Any]:
        pairs = zip(self.axes.items(), np.clip(position, 0, _BELOW_1).tolist(), strict=True)
        return {name: axis.at(at) for (name, axis), at in pairs}

    def snapped(self, positions: np.ndarray) -> np.ndarray:
        """Reflect positions into the cube, and move them onto the options of each discrete axis."""
        positions = (1 - np.abs(1 - np.abs(positions))).clip(0, _BELOW_1)
        for column, axis in zip(positions.T, self.axes.values(), strict=True):
            if count := _count_of_options(axis):
                column[:] = (np.floor(column * count) + 0.5) / count
        return positions


def _count_of_options(axis: Axis) -> int:
    """How many equally likely values an axis has; 0 for any other range."""
    if axis.form == "choice":
        return len(axis.values)
    if axis.form == "pow2":
        return int(axis.values[1].bit_length() - axis.values[0].bit_length() + 1)
    return int(axis.values[1] - axis.values[0] + 1) if axis.form == "int" else 0


def _options(axis: Axis) -> list[Any]:
    return sorted(axis.values) if axis.is_ordered else axis.values


def _position(axis: Axis, value: Any) -> float:
    value = as_in_a_spec(value)
    return axis.quantile(value) if axis.holds(value) else 0.5
