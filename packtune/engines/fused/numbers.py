"""The parameters in which the runs of a stack may differ, as tensors."""

import collections
import math
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

from packtune.algorithms.parameter import Role
from packtune.engines.fused.members import Member
from packtune.engines.fused.transfers import to_device


class Numbers(Protocol):
    """A named tuple with a [runs, 1] tensor for each float that the algorithm declares a `number`.

    Each holds its value for the coming iteration, with its schedule applied. A limit that is
    switched off is infinite.
    """

    def __getattr__(self, name: str) -> Tensor: ...

    def _replace(self, **changes: Tensor) -> Self: ...


@cache
def numbers_class(kind: Any) -> Any:
    """One class for each algorithm, because torch's compiler tells inputs apart by their class."""
    floats = [n for n, each in kind.declared.items() if each.role == Role.NUMBER and each.is_float]
    return collections.namedtuple("Numbers", floats)


def numbers_of(members: Sequence[Member], device: torch.device) -> Numbers:
    kind: type = type(members[0].params)
    numbers = numbers_class(kind)
    with np.errstate(over="ignore"):
        table = np.array([_row(member, numbers._fields) for member in members], np.float32)
    return numbers(*to_device(table.T[:, :, None].copy(), device))


def _row(member: Member, names: Sequence[str]) -> list[float]:
    params = member.params
    values = params.as_dict() | {"gamma": member.recent.gamma}
    for name in params.schedules():
        values[name] = params.scheduled(name, member.steps, member.iterations)
    return [math.inf if values[name] is None else values[name] for name in names]
