"""A copy of a stack as its last whole iteration left it."""

from collections.abc import Sequence

import numpy as np
import torch

from packtune.engines.fused.device.transfers import to_host
from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Tensors

# Runs are mostly saved in order, and each trip to the host has a fixed cost.
_ROWS_A_TRIP = 32


class Snapshot:
    """Runs are saved from this while the next iteration is under way, or after it has failed.

    Its memory is taken at the start, so that a full card cannot prevent a copy.
    """

    def __init__(self, state: Tensors) -> None:
        self._copy = {name: torch.empty_like(tensor) for name, tensor in state.items()}
        self._buffers: list[tuple[Member, list]] = []
        self._fetched: dict[int, list[np.ndarray]] = {}
        self.state: Tensors | None = None
        """None before the first iteration has ended."""

    def take(self, state: Tensors, members: Sequence[Member]) -> None:
        for name, tensor in state.items():
            self._copy[name].copy_(tensor)
        self.state, self._fetched = self._copy, {}
        self._buffers = [(member, list(member.buffer)) for member in members if member.buffer]

    def on_host(self, row: int) -> list[np.ndarray]:
        """One run's part of each entry of the state."""
        first = row - row % _ROWS_A_TRIP
        if first not in self._fetched:
            rows = slice(first, first + _ROWS_A_TRIP)
            self._fetched = {first: to_host(*(tensor[rows] for tensor in self._copy.values()))}
        return [each[row - first, ...] for each in self._fetched[first]]

    def restore_buffers(self, members: Sequence[Member]) -> None:
        for member in members:
            member.buffer = []
        for member, buffer in self._buffers:
            member.buffer = buffer
