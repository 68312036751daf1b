"""Per-run numbers: the hyperparameters, such as `lr`, in which a stack's runs may differ."""

import collections
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.members import Member


class Numbers(Protocol):
    """A named tuple with a [runs, 1] tensor for each float that the algorithm declares a `number`.

    Each holds its value for the coming iteration, with its schedule applied. A limit that is
    switched off is infinite.
    """

    def __getattr__(self, name: str) -> Tensor: ...

    def _replace(self, **changes: Tensor) -> Self: ...


@cache
def numbers_class(kind: Any) -> Any:
    """An algorithm's `Numbers`. Cached, since `torch.compile` tells inputs apart by class."""
    return collections.namedtuple("Numbers", kind.float_numbers())


def current_numbers(members: Sequence[Member]) -> dict[str, np.ndarray]:
    """Each number's value in each run for the coming iteration, after any decay, in float64."""
    params = members[0].params
    table = np.array([member.numbers for member in members]).T
    columns = dict(zip(params.float_numbers(), table, strict=True))
    if moving := {row: each for row, each in enumerate(members) if each.has_decays}:
        rows, runs = list(moving), moving.values()
        for name in params.schedules():
            columns[name][rows] = [m.params.scheduled(name, m.steps, m.iterations) for m in runs]
    return columns


def as_tensors(kind: type, columns: dict[str, np.ndarray], device: torch.device) -> Numbers:
    """Put `current_numbers` on the device. `kind` is the class of the runs' parameters."""
    with np.errstate(over="ignore"):
        table = np.array(list(columns.values()), np.float32)
    return numbers_class(kind)(*to_device(table[:, :, None], device))
