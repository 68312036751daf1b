"""The gradient steps that an off-policy algorithm takes on samples of its replay buffer."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.device.capture import Graphs
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Transitions
from packtune.engines.fused.state import Tensors


class Round(NamedTuple):
    """The inputs of the updates that follow one rollout. Only runs that are `learning` change."""

    stored: Transitions
    spans: np.ndarray  # As from `Replay.spans`
    drawn: Tensor  # [runs, updates, size], random whole numbers
    noise: Tensor  # [runs, updates, k, size], standard normal
    learning: np.ndarray  # [runs]
    moves_actor: Sequence[bool]  # [updates]

    def picks(self) -> Tensor:
        """Turn `drawn` into each minibatch's rows of `stored`, counted over all runs."""
        firsts, sizes = to_device(self.spans.T[:, :, None, None].copy(), self.drawn.device)
        return self.drawn.remainder(sizes).add_(firsts)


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
    """

    def __init__(self, step: Step, graphs: Graphs) -> None:
        self._step, self._graphs = step, graphs

    def take(self, state: Tensors, round_: Round, numbers: Numbers) -> Tensor:
        """Returns the statistics of the last update."""
        picks = round_.picks()
        idle = to_device(np.flatnonzero(~round_.learning), picks.device)
        kept = {name: tensor[idle] for name, tensor in state.items()} if len(idle) else {}
        observations, table = (each.flatten(0, 1) for each in round_.stored)
        for index, moves_actor in enumerate(round_.moves_actor):
            rows = picks[:, index]
            pair = observations[rows].permute(2, 0, 1, 3).contiguous()
            batch = Minibatch(pair[0], pair[1], table[rows].mT.contiguous(), round_.noise[:, index])
            step = functools.partial(self._step, state, moves_actor)
            statistics = self._graphs.of(step, state, "the update", moves_actor)(batch, numbers)
        for name, rows in kept.items():
            state[name][idle] = rows
        return statistics


def move_target(target: Tensor, weights: Tensor, tau: Tensor) -> None:
    """Polyak averaging, in place. A `tau` of 0 or 1 is exact."""
    with torch.no_grad():
        target.mul_(1 - tau).add_(weights * tau)
