"""All that a stack does differently on a CPU and on a GPU. It chooses once, as it starts."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import to_host
from packtune.engines.fused.draws import split_mix
from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors

Begun = TypeVar("Begun")
Result = TypeVar("Result")
AHEAD_FROM = 32
"""The fewest runs for which a GPU works ahead. That wastes one iteration at the trial's end."""
# Runs are mostly saved in order, and each trip to the host has a fixed cost.
_ROWS_A_TRIP = 32


class StackDevice:
    """A stack's device. This class is the CPU, whose state is always current and on the host."""

    keeps_rows = False
    """Whether ended runs stay in the stack, as CUDA graphs and a GPU's choice of kernels need."""
    works_ahead = False
    streams: str | None = None
    """The kind of random streams that a run's record names, if they are not numpy's."""

    def prepare(self, state: Tensors, runs_that_may_go_ahead: int) -> None:
        """Called once the state exists. The count is 0 if an iteration also changes the host."""

    def iterate(self, begin: Callable[[], Begun], finish: Callable[[Begun], Result]) -> Result:
        """Run an iteration: `begin` gives the device its work, and `finish` waits for it."""
        return finish(begin())

    def weights_to_hash(self, weights: Tensor) -> Tensor:
        """What goes to the host in each iteration, for the runs' fingerprints."""
        return weights

    def take_snapshot(self, state: Tensors, members: Sequence[Member]) -> None:
        """Called whenever the state is fit to be saved."""

    def settled(self, state: Tensors) -> Tensors:
        """The state as of the last finished iteration."""
        return state

    def settled_row(self, state: Tensors, row: int) -> Arrays:
        """A copy of one run's part of `settled`, on the host."""
        copies = to_host(*(tensor[row] for tensor in state.values()))
        return {name: each.copy() for name, each in zip(state, copies, strict=True)}

    def roll_back(self, members: Sequence[Member]) -> bool:
        """After a failed iteration, go back to the last snapshot. False if there is none."""
        return False

    def close(self) -> None:
        """Free the device memory that it holds."""


class GpuDevice(StackDevice):
    """Begins the next iteration while the host records the last, and saves runs from a snapshot.

    The snapshot also survives an iteration that runs out of memory. Its own memory is taken at the
    start, so that a full card cannot prevent a copy.
    """

    keeps_rows, streams = True, "counted"

    def __init__(self) -> None:
        self._next: Any = None
        self._snapshot: Tensors = {}
        self._is_taken = False

    def prepare(self, state: Tensors, runs_that_may_go_ahead: int) -> None:
        self._snapshot = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        self.works_ahead = runs_that_may_go_ahead >= AHEAD_FROM

    def iterate(self, begin: Callable[[], Begun], finish: Callable[[Begun], Result]) -> Result:
        begun, self._next = self._next or begin(), None
        if isinstance(begun, Exception):
            raise begun
        result = finish(begun)
        try:
            self._next = begin() if self.works_ahead else None
        except Exception as error:
            self._next = error  # It belongs to the next iteration, which may never be asked for.
        return result

    def weights_to_hash(self, weights: Tensor) -> Tensor:
        """A 64-bit hash of each run's weights, as four floats. They are NaN unless all are finite.

        It is a sum of integers, so it comes out the same in any order.
        """
        positions = torch.arange(weights.shape[1], device=weights.device)
        multipliers = split_mix(torch.zeros_like(positions), positions) | 1
        digest = (weights.view(torch.int32) * multipliers).sum(dim=1, keepdim=True)
        is_finite = weights.isfinite().all(dim=1, keepdim=True)
        return torch.where(is_finite, digest.view(torch.int16).float(), torch.nan)

    def take_snapshot(self, state: Tensors, members: Sequence[Member]) -> None:
        for name, tensor in state.items():
            self._snapshot[name].copy_(tensor)
        self._buffers = {row: list(each.buffer) for row, each in enumerate(members) if each.buffer}
        self._fetched: dict[int, list[np.ndarray]] = {}
        self._is_taken = True

    def settled(self, state: Tensors) -> Tensors:
        return self._snapshot if self._is_taken else state

    def settled_row(self, state: Tensors, row: int) -> Arrays:
        if not self._is_taken:
            return super().settled_row(state, row)
        first = row - row % _ROWS_A_TRIP
        if first not in self._fetched:
            rows = slice(first, first + _ROWS_A_TRIP)
            self._fetched = {first: to_host(*(each[rows] for each in self._snapshot.values()))}
        named = zip(self._snapshot, self._fetched[first], strict=True)
        return {name: each[row - first, ...].copy() for name, each in named}

    def roll_back(self, members: Sequence[Member]) -> bool:
        for row, member in enumerate(members) if self._is_taken else ():
            member.buffer = self._buffers.get(row, [])
        return self._is_taken

    def close(self) -> None:
        self._next, self._snapshot, self._is_taken = None, {}, False
        self._buffers, self._fetched = {}, {}
