"""Writes an env's observation into a flat row, in the order of Gymnasium's `flatten`."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

from packtune.envs.failures import EnvMistake
from packtune.envs.spaces.actions import Path, as_keys, leaves, part_at
from packtune.errors import short_repr

Writer = Callable[[Any, np.ndarray], None]
"""(observation, row). Raises EnvMistake where the observation does not fit the space."""


def observation_writer(space: gym.Space[Any]) -> Writer:
    """A function that flattens one observation of this space into a row, and checks its shape."""
    parts, first = [], 0
    for path, leaf in leaves(space):
        last = first + gym.spaces.flatdim(leaf)
        parts.append((path, _leaf_writer(leaf, path), slice(first, last)))
        first = last
    if len(parts) == 1 and not parts[0][0]:
        return parts[0][1]

    def write(observation: Any, row: np.ndarray) -> None:
        for path, write_part, columns in parts:
            try:
                part = part_at(observation, path)
            except (LookupError, TypeError):
                raise EnvMistake(
                    f"the env gave an observation that has no {as_keys(path)}, which its "
                    f"observation_space declares; it was {short_repr(observation)}"
                ) from None
            write_part(part, row[columns])

    return write


def _leaf_writer(space: Any, path: Path) -> Writer:
    shape, dtype = space.shape, space.dtype
    is_flat = len(shape or ()) == 1

    def mistake(found: str, wanted: str) -> EnvMistake:
        return EnvMistake(
            f"the env gave an observation{as_keys(path)} {found}; it should {wanted}, as its "
            "observation_space declares"
        )

    def write_box(value: Any, row: np.ndarray) -> None:
        if type(value) is not np.ndarray or value.shape != shape or value.dtype != dtype:
            value = as_array(value)
        row[...] = value if is_flat else value.ravel()

    def as_array(value: Any) -> np.ndarray:
        try:
            array = np.asarray(value, dtype)
        except (TypeError, ValueError):
            array = None
        if array is None or value is None:
            raise mistake(f"of {short_repr(value)}", f"be an array of the shape {shape}")
        if array.shape != shape and array.squeeze().shape != tuple(n for n in shape if n != 1):
            raise mistake(f"of the shape {array.shape}", f"have the shape {shape}")
        return array.reshape(shape)

    def write_discrete(value: Any, row: np.ndarray) -> None:
        index = value - start if type(value) is int else as_array(value).item() - start
        if not 0 <= index < len(row):
            raise mistake(f"of {short_repr(value)}", f"lie in {space}")
        row.fill(0)
        row[index] = 1

    def write_other(value: Any, row: np.ndarray) -> None:
        try:
            row[:] = gym.spaces.flatten(space, as_array(value) if shape else value)
        except (TypeError, ValueError, LookupError):
            raise mistake(f"of {short_repr(value)}", f"lie in {space}") from None

    if isinstance(space, Discrete):
        start = int(space.start)
        return write_discrete
    return write_box if isinstance(space, Box) else write_other
