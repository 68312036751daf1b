"""A stack's state: every tensor that outlives an iteration, by name, with the run as first axis.

Checkpoints store these names, so they never change.
"""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from torch import Tensor

T = TypeVar("T")
Tensors = dict[str, Tensor]
Arrays = dict[str, np.ndarray]
"""One run's part of the state, without the first axis."""

MOMENTS = "observation_moments"


def prefixed(prefix: str, entries: Mapping[str, T]) -> dict[str, T]:
    """Name some entries so that `with_prefix` finds them again."""
    return {prefix + name: each for name, each in entries.items()}


def policy_names(state: Tensors | Arrays) -> list[str]:
    """The entries that make up a policy. `MOMENTS` exists only under `normalize_observations`."""
    return [name for name in ("weights", MOMENTS) if name in state]
