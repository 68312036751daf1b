"""The replay buffers of a stack's runs, in tensors that grow as they fill."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import Numbers
from packtune.store.runs.buffers import PART_BYTES, Rows, SavedBuffer

_FIRST_ROWS = 1024


class Transitions(NamedTuple):
    """Transitions as a replay buffer stores them. Both tensors have the same leading axes.

    The table's columns are the action, the reward and the discount on the next observation's value,
    which is 0 after a termination. With action masks, that of the next observation follows.
    """

    observations: Tensor  # [..., 2, features]: the observation and the next one
    table: Tensor  # [..., columns]


class Ends(NamedTuple):
    """Where episodes ended among the steps of a round, as [runs, steps, envs, ...] on the host."""

    real: np.ndarray
    terminated: np.ndarray
    ended: np.ndarray
    info: Mapping[str, np.ndarray]


class OtherGoals(NamedTuple):
    """Goals that a sample may take in place of its own, which begins at the feature `first`."""

    stored: Tensor  # [runs, rows, k, goal + reward + discount]
    first: int
    reward_column: int  # Of the table
    waiting: Any  # [runs, 2]: the first row that has none yet, and how many follow from it


class Replay:
    """A ring buffer of `capacity` transitions for each run. `stored` is [runs, rows, ...].

    A member's `slot` is its run's place here, also once others have left the stack. Its step number
    i lies in row i % capacity, and `Member.stored` counts its steps. A subclass may keep further
    `tensors` for each row, and fill them as it `follow`s the episodes.
    """

    follows_episodes: ClassVar[bool] = False
    info_defaults: Mapping[str, np.ndarray] = {}
    """The keys of the env's `info` that `follow` needs, as in `FusedAlgorithm`."""

    def __init__(self, capacity: int, blank: Transitions) -> None:
        """`blank` has the tensors' dtypes and device, with leading axes [runs, 0]."""
        self.capacity, self.stored = capacity, blank
        self._device = blank.table.device

    @property
    def rows(self) -> int:
        return self.stored.table.shape[1]

    @property
    def tensors(self) -> dict[str, Tensor]:
        """All that it stores, each as [runs, rows, ...], by its name in a saved buffer."""
        return self.stored._asdict()

    def _hold(self, tensors: dict[str, Tensor]) -> None:
        self.stored = Transitions(**tensors)

    def make_room(self, steps: int) -> None:
        """Grow to hold this many steps of each run. Sizes double, up to exactly `capacity`."""
        if min(steps, self.capacity) <= self.rows:
            return
        rows = self.capacity
        while rows // 2 >= max(steps, _FIRST_ROWS):
            rows //= 2

        def grown(old: Tensor) -> Tensor:
            new = old.new_zeros(len(old), rows, *old.shape[2:])
            new[:, : old.shape[1]] = old
            return new

        self._hold({name: grown(each) for name, each in self.tensors.items()})

    def size(self, member: Member) -> int:
        return min(member.stored, self.capacity)

    def add(self, members: Sequence[Member], steps: Transitions, real: np.ndarray) -> None:
        """Store those of the steps [runs, count, ...] that are `real`, in their order."""
        places: list[int] = []
        counts, capacity = real.sum(axis=1).tolist(), self.capacity
        self.make_room(max(each.stored + n for each, n in zip(members, counts, strict=True)))
        if max(counts) > capacity:
            # Only the latest, since two writes to one row come in any order.
            real = real & (real[:, ::-1].cumsum(axis=1)[:, ::-1] <= capacity)
        rows = self.rows
        for member, count in zip(members, counts, strict=True):
            member.stored += count
            numbers = range(member.stored - min(count, capacity), member.stored)
            places += [member.slot * rows + number % capacity for number in numbers]
        into = to_device(np.array(places, np.int64), self._device)
        taken = (
            slice(None)
            if len(places) == real.size
            else to_device(np.flatnonzero(real), self._device)
        )
        for kept, new in zip(self.stored, steps, strict=True):
            kept.flatten(0, 1).index_copy_(0, into, new.flatten(0, 1)[taken])

    def add_on_device(
        self, slots: Tensor, stored: Tensor, steps: Transitions, real: Tensor
    ) -> None:
        """As `add`, without reading a value back. `slots` and `stored` [runs, 1] stand for the
        members', and `stored` moves on. All of `capacity` must have its room.

        The shapes may not depend on `real`, so the rows that follow the new ones are written too,
        with what they hold.
        """
        so_far = real.cumsum(dim=1)
        ranks = torch.arange(min(real.shape[1], self.capacity), device=self._device)
        ranks = ranks + (so_far[:, -1:] - self.capacity).clamp_(min=0)
        is_new = (ranks < so_far[:, -1:]).flatten()
        runs = torch.arange(len(real), device=self._device)[:, None]
        taken = torch.searchsorted(so_far, ranks, right=True).clamp_(max=real.shape[1] - 1)
        taken = (taken + runs * real.shape[1]).flatten()
        into = ((stored + ranks) % self.capacity + slots * self.rows).flatten()
        for kept, new in zip(self.stored, steps, strict=True):
            rows, chosen = kept.flatten(0, 1), new.flatten(0, 1).index_select(0, taken)
            keeps = is_new.view(-1, *[1] * (rows.dim() - 1))
            rows.index_copy_(0, into, torch.where(keeps, chosen, rows.index_select(0, into)))
        stored.add_(so_far[:, -1:])

    def follow(self, members: Sequence[Member], ends: Ends, numbers: Numbers) -> None:
        """Called once a round's steps are stored, if it `follows_episodes`."""

    def settled(self, member: Member) -> int:
        """The number of a run's steps whose rows will not change any more."""
        return member.stored

    def goals_to_sample(self, members: Sequence[Member]) -> OtherGoals | None:
        return None

    def spans(self, members: Sequence[Member]) -> np.ndarray:
        """Where to sample: each run's first row, counted over all runs, and its size. [runs, 2]."""
        rows = self.rows
        return np.array([(each.slot * rows, self.size(each) or 1) for each in members], np.int64)

    def saved(self, member: Member) -> SavedBuffer:
        """A run's buffer for its checkpoint. Its rows are copied only as they are read."""
        last, tensors = self.settled(member), self.tensors.values()
        row_bytes = sum(each.shape[2:].numel() * each.element_size() for each in tensors)

        def read(start: int) -> Iterator[Rows]:
            for first in range(start, last, length := max(PART_BYTES // row_bytes, 1)):
                yield self._rows(member, first, min(first + length, last))

        return SavedBuffer(max(member.stored - self.capacity, 0), last, row_bytes, read)

    def restore(self, member: Member, saved: SavedBuffer) -> None:
        member.stored = saved.last
        self.make_room(saved.last)
        for first, last, arrays in saved.read(saved.first):
            start = max(first, saved.first)
            self._put(member, start, last, {n: each[start - first :] for n, each in arrays.items()})

    def _rows(self, member: Member, first: int, last: int) -> Rows:
        at = member.slot, self._places(first, last)
        return Rows(first, last, {n: each[at].cpu().numpy() for n, each in self.tensors.items()})

    def _put(self, member: Member, first: int, last: int, arrays: Mapping[str, np.ndarray]) -> None:
        """Write saved rows back, as the latest of their run."""
        member.stored = last
        self.make_room(last)
        at = member.slot, self._places(first, last)
        for name, kept in self.tensors.items():
            kept[at] = torch.tensor(arrays[name], device=self._device)

    def _places(self, first: int, last: int) -> Tensor:
        return torch.arange(first, last, device=self._device) % self.capacity

    def close(self) -> None:
        """Free its memory."""
        self._hold({name: each[:, :0].clone() for name, each in self.tensors.items()})
