"""The gradient steps that an off-policy algorithm takes on samples of its replay buffer."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.capture import Graphs
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import OtherGoals, Transitions
from packtune.engines.fused.state import Tensors


class Round(NamedTuple):
    """The inputs of the updates that follow one rollout. Only runs that are `learning` change."""

    stored: Transitions
    spans: Any  # As from `Replay.spans`. Like `goals.waiting`, it may lie on the device.
    drawn: Tensor  # [runs, updates, size], random whole numbers
    noise: Tensor  # [runs, updates, k, size], standard normal
    learning: np.ndarray  # [runs]
    moves_actor: Sequence[bool]  # [updates]
    goals: OtherGoals | None = None

    def picks(self) -> Tensor:
        """Turn `drawn` into each minibatch's rows of `stored`, counted over all runs."""
        firsts, sizes = self._columns(self.spans)
        return self.drawn.remainder(sizes).add_(firsts)

    def goal_picks(self) -> Tensor:
        """Which of its row's other `goals` each sample takes, or -1 for the real one."""
        assert self.goals
        (_, sizes), (first_waiting, waiting) = map(self._columns, (self.spans, self.goals.waiting))
        is_waiting = (self.drawn - first_waiting).remainder_(sizes) < waiting
        # The high bits, since the low ones have picked the row.
        picks = (self.drawn >> 32).remainder_(self.goals.stored.shape[2] + 1).sub_(1)
        return picks.masked_fill_(is_waiting, -1)

    def _columns(self, table: np.ndarray | Tensor) -> Tensor:
        if isinstance(table, Tensor):
            return table.T[:, :, None, None]
        return to_device(table.T[:, :, None, None].copy(), self.drawn.device)

    def minibatches(self) -> Iterator["Minibatch"]:
        picks = self.picks()
        goal_picks = self.goal_picks() if self.goals else picks
        observations, table = (each.flatten(0, 1) for each in self.stored)
        for index in range(picks.shape[1]):
            rows = picks[:, index]
            pair = observations[rows].permute(2, 0, 1, 3).contiguous()
            batch = Minibatch(pair[0], pair[1], table[rows].mT.contiguous(), self.noise[:, index])
            if self.goals:
                _take_goals(batch, self.goals, rows, goal_picks[:, index])
            yield batch


class Minibatch(NamedTuple):
    seen: Tensor  # [runs, size, features], like the next
    next_seen: Tensor
    table: Tensor  # [runs, columns, size], as in `Transitions`
    noise: Tensor  # [runs, k, size]


Step = Callable[[Tensors, bool, Minibatch, Numbers], Tensor]
"""(state, whether the actor moves, minibatch, numbers) -> statistics [runs, k]. It changes the
state in place, and must not wait for the device."""


class Updates:
    """Takes a round's updates in torch: it calls an algorithm's step on each minibatch.

    The step may be a CUDA graph. The buffer moves as it grows, so minibatches are picked outside.
    On a GPU, rounds/ takes its place unless a subclass of the algorithm has rounds of its own.
    """

    def __init__(self, step: Step, graphs: Graphs) -> None:
        self._step, self._graphs = step, graphs

    def take(self, state: Tensors, round_: Round, numbers: Numbers) -> Tensor:
        """Returns the statistics of the last update."""
        idle = to_device(np.flatnonzero(~round_.learning), round_.drawn.device)
        kept = {name: tensor[idle] for name, tensor in state.items()} if len(idle) else {}
        for moves_actor, batch in zip(round_.moves_actor, round_.minibatches(), strict=True):
            step = functools.partial(self._step, state, moves_actor)
            statistics = self._graphs.of(step, state, "the update", moves_actor)(batch, numbers)
        for name, rows in kept.items():
            state[name][idle] = rows
        return statistics


def _take_goals(batch: Minibatch, goals: OtherGoals, rows: Tensor, picks: Tensor) -> None:
    """Write other goals into a minibatch, with their rewards and discounts."""
    other, is_real = goals.stored.flatten(0, 1)[rows, picks], (picks < 0)[..., None]
    size, table = other.shape[2] - 2, batch.table.mT
    shown = (each.narrow(2, goals.first, size) for each in (batch.seen, batch.next_seen))
    for own in shown:
        own.copy_(torch.where(is_real, own, other[..., :size]))
    own = table.narrow(2, goals.reward_column, 2)
    own.copy_(torch.where(is_real, own, other[..., size:]))


def move_target(target: Tensor, weights: Tensor, tau: Tensor) -> None:
    """Polyak averaging, in place. A `tau` of 0 or 1 is exact."""
    with torch.no_grad():
        target.mul_(1 - tau).add_(weights * tau)
