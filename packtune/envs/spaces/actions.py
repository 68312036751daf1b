"""Lays any action space out flat, and turns flat actions back into those of the env.

A flat action holds first its *choices*, each an index from 0, and then its continuous *axes*. A
Discrete is one choice, a MultiDiscrete or a MultiBinary one for each entry, and a Box one axis for
each entry. Dict and Tuple join those of their parts.
"""

import math
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from packtune.errors import BadInput, short_repr

Path = tuple[str | int, ...]


def leaves(space: gym.Space[Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The plain spaces within nested Dicts and Tuples, in Gymnasium's order, with their keys."""
    if isinstance(space, Dict | Tuple):
        for key, part in space.items() if isinstance(space, Dict) else enumerate(space):
            yield from leaves(part, (*path, key))
    else:
        yield path, space


def as_keys(path: Path) -> str:
    return "".join(f"[{key!r}]" for key in path)


def part_at(value: Any, path: Path) -> Any:
    for key in path:
        value = value[key]
    return value


def choices_of(space: gym.Space[Any]) -> tuple[int, ...]:
    """How many options each choice has. Raises BadInput for a space that has no flat form."""
    choices: list[int] = []
    for _, leaf in leaves(space):
        if isinstance(leaf, Discrete):
            choices.append(int(leaf.n))
        elif isinstance(leaf, MultiDiscrete):
            choices += leaf.nvec.ravel().tolist()
        elif isinstance(leaf, MultiBinary):
            choices += [2] * math.prod(leaf.shape)
        elif not isinstance(leaf, Box):
            raise BadInput(
                f"its action space holds {short_repr(leaf)}; actions may be Discrete, "
                "MultiDiscrete, MultiBinary or Box, or a Dict or Tuple of these"
            )
    return tuple(choices)


class Axes(NamedTuple):
    """The bounds of each axis. A policy's output x stands for `centre` + x `radius`."""

    low: np.ndarray
    high: np.ndarray
    centre: np.ndarray
    radius: np.ndarray


def axes_of(space: gym.Space[Any], scaled: bool = True) -> Axes:
    """The continuous axes of an action space.

    If `scaled`, a policy's outputs in [-1, 1] span each bounded Box. In a Box of integers, each
    value then gets an equal part of that range.
    """
    columns = [np.empty((4, 0))]
    for box in (leaf for _, leaf in leaves(space) if isinstance(leaf, Box)):
        low, high = box.low.ravel().astype(float), box.high.ravel().astype(float)
        centre, radius = np.zeros(len(low)), np.ones(len(low))
        if scaled and box.is_bounded():
            centre, radius = (high + low) / 2, (high - low + holds_whole_numbers(box)) / 2
        columns.append(np.array([low, high, centre, radius]))
    return Axes(*np.concatenate(columns, axis=1))


def holds_whole_numbers(box: Box) -> bool:
    return box.low.dtype.kind != "f"


def flat_action(space: gym.Space[Any], action: Any) -> np.ndarray | None:
    """The reverse of `ActionDecoder`, for one action. None if that is not in the space."""
    choices, axes = [], []
    for path, leaf in leaves(space):
        try:
            values = np.asarray(part_at(action, path), float).reshape(leaf.shape)
        except (LookupError, TypeError, ValueError, RuntimeError):
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            own = values.astype(leaf.dtype)
        if not leaf.contains(own) or (own.dtype.kind != "f" and (own != values).any()):
            return None
        if isinstance(leaf, Box):
            axes += own.ravel().tolist()
        else:
            choices += np.ravel(own - getattr(leaf, "start", 0)).tolist()
    return np.array(choices + axes, np.float32)


def by_parts(space: gym.Space[Any], make: Callable[[Any, slice], Any]) -> Any:
    """`make(leaf, entries)` for each plain space, nested as the space is.

    `entries` says where that leaf lies in a flat action.
    """
    starts = {False: 0, True: len(choices_of(space))}

    def of(part: Any) -> Any:
        if isinstance(part, Dict):
            return {key: of(each) for key, each in part.items()}
        if isinstance(part, Tuple):
            return tuple(map(of, part))
        first = starts[is_box := isinstance(part, Box)]
        starts[is_box] = last = first + math.prod(part.shape)
        return make(part, slice(first, last))

    return of(space)


class ActionDecoder:
    """Turns the flat actions of several envs, [envs, entries], into actions of their space.

    A lone Discrete may also come as [envs]. The axes of a float32 Box must be within its bounds
    already. Any other Box is clipped here, since converting a bound may move it outside.
    """

    def __init__(self, space: gym.Space[Any]) -> None:
        self._is_nested = isinstance(space, Dict | Tuple)
        self._parts = by_parts(space, _part_decoder) if self._is_nested else None
        self.batch: Callable[[np.ndarray], Any]
        self.batch = self._nested if self._is_nested else _leaf_decoder(space)
        """Gives the actions as a vector env takes them. They share no memory with the flat ones."""

    def each(self, flat: np.ndarray) -> Any:
        """The actions as a sequence, with one for each env."""
        batch = self.batch(flat)
        if not self._is_nested:
            return batch
        return [_mapped(itemgetter(index), batch) for index in range(len(flat))]

    def _nested(self, flat: np.ndarray) -> Any:
        return _mapped(lambda decode: decode(flat), self._parts)


def _part_decoder(space: Any, entries: slice) -> Callable[[np.ndarray], np.ndarray]:
    decode = _leaf_decoder(space)
    return lambda flat: decode(flat[:, entries])


def _leaf_decoder(space: Any) -> Callable[[np.ndarray], np.ndarray]:
    shape, dtype = (-1, *space.shape), space.dtype

    def converted(flat: np.ndarray) -> np.ndarray:
        return flat.astype(dtype, order="C").reshape(shape)

    def rounded(flat: np.ndarray) -> np.ndarray:
        within = np.rint(flat.reshape(shape).clip(space.low, space.high))
        with np.errstate(invalid="ignore"):
            return converted(within).clip(space.low, space.high)

    def clipped(flat: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(converted(flat), space.low), space.high)

    if not isinstance(space, Box):
        start = getattr(space, "start", 0)
        return (lambda flat: converted(flat) + start) if np.any(start) else converted
    if holds_whole_numbers(space):
        return rounded
    return converted if dtype == np.float32 else clipped


def _mapped(change: Callable[[Any], Any], nested: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _mapped(change, part) for key, part in nested.items()}
    if isinstance(nested, tuple):
        return tuple(_mapped(change, part) for part in nested)
    return change(nested)
