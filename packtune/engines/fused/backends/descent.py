"""Takes optimiser steps down a loss, with gradient accumulation and loss scaling."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from packtune.engines.fused.backends.optimiser import Optimiser
from packtune.engines.fused.device.capture import Graphs
from packtune.engines.fused.nets.base import Heads, Net
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Tensors

Loss = Callable[[Heads, Tensor, Numbers], tuple[Tensor, Tensor]]
"""(heads, table, numbers) -> (loss [runs], statistics [runs, k]), both as weighted means.

The table holds each sample's fixed inputs, such as its action and advantage, as
[runs, columns, samples]. Its last column holds the samples' weights.
"""


def with_term(loss: Loss, term: Loss) -> Loss:
    """The sum of two losses. Its statistics are the total, the rest of `loss`'s, and the term."""

    def both(heads: Heads, table: Tensor, numbers: Numbers) -> tuple[Tensor, Tensor]:
        (first, statistics), (second, mean) = (each(heads, table, numbers) for each in (loss, term))
        return first + second, with_mean(statistics, mean)

    return both


def with_mean(statistics: Tensor, of_term: Tensor) -> Tensor:
    return torch.cat([statistics[:, :1] + of_term, statistics[:, 1:], of_term], dim=1)


def picked(source: Tensor, rows: Tensor) -> Tensor:
    """Each run's `rows` [runs, count] of its part of `source` [runs, rows, columns]."""
    runs = torch.arange(len(rows), device=rows.device)[:, None]
    flat = (rows + runs * source.shape[1]).flatten()
    return source.flatten(0, 1).index_select(0, flat).unflatten(0, rows.shape)


def in_turn(order: Tensor) -> Tensor:
    """An order of the same shape that takes each run's rows one after another."""
    rows = torch.arange(order[0].numel(), dtype=torch.int32, device=order.device)
    return rows.repeat(len(order)).view(order.shape)


def minibatches(
    observations: Tensor, table: Tensor, order: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Each minibatch's rows, its observations, and its table as a `Loss` takes it."""
    for rows in order.transpose(0, 1).contiguous():
        yield rows, picked(observations, rows), picked(table, rows).mT.contiguous()


class GradientDescent:
    """Trains a net on one loss. Only the net computes in `dtype`; the loss is float32.

    `piece` is the most samples that `steps` passes through the net at once.
    """

    graphs = Graphs(False, [])
    """Where `steps` records its step on one minibatch."""

    def __init__(
        self, net: Net, loss: Loss, optimiser: Optimiser, dtype: torch.dtype, piece: int
    ) -> None:
        self.optimiser, self.dtype = optimiser, dtype
        self._net, self._loss, self._piece = net, loss, piece
        self._evaluate: Any = self._forward
        self._move: Any = optimiser.step
        self._usual: Tensors = {}
        self.computed_in: torch.dtype | None = None

    @property
    def loops_on_host(self) -> bool:
        """Whether `steps` launches kernels for each minibatch, and not one for all."""
        return type(self).steps is GradientDescent.steps

    def compile_with(self, compiler: Callable[[Any], Any]) -> None:
        self._evaluate, self._move = compiler(self._evaluate), compiler(self._move)

    def steps(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        """Take a step for each minibatch, and return the last one's statistics.

        `observations` and `table` are [runs, rows, columns]. `order` picks the rows of each
        minibatch, and is [runs, minibatches, size].
        """
        if self.graphs.records and self._is_usual(state):
            return self._recorded_steps(state, (observations, table, numbers), order)
        for _, seen, columns in minibatches(observations, table, order):
            statistics = self.step(state, seen, columns, numbers, self._piece)
        return statistics

    def _is_usual(self, state: Tensors) -> bool:
        """Whether these are the tensors of the first call, whose addresses a graph would hold."""
        self._usual = self._usual or dict(state)
        return all(self._usual.get(name) is each for name, each in state.items())

    def _recorded_steps(
        self, state: Tensors, inputs: tuple[Tensor, Tensor, Numbers], order: Tensor
    ) -> Tensor:
        """Replay one graph for each minibatch. One for all could hold a million kernels."""
        variant = self, inputs[0].shape, inputs[1].shape, order.shape[2]
        held = self.graphs.held(variant)
        observations, table, numbers = held.put("inputs", inputs)

        def step(rows: Tensor) -> None:
            _, seen, columns = next(minibatches(observations, table, rows))
            held.put("statistics", self.step(state, seen, columns, numbers, self._piece))

        graph = self.graphs.of(step, state, "the update", variant)
        for rows in order.split(1, dim=1):
            graph(rows)
        return held["statistics"].clone()

    def steps_on_picked(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        """As `steps`, with a table that already has a row for each entry of `order`."""
        seen = picked(observations, order.flatten(1))
        return self.steps(state, seen, table, in_turn(order), numbers)

    def step(
        self, state: Tensors, observations: Tensor, table: Tensor, numbers: Numbers, piece: int
    ) -> Tensor:
        """Take one step on all these samples, and return their statistics."""
        gradient, statistics = self.gradient(state, observations, table, numbers, piece)
        self._move(state, gradient, numbers)
        return statistics

    def gradient(
        self, state: Tensors, observations: Tensor, table: Tensor, numbers: Numbers, piece: int
    ) -> tuple[Tensor, Tensor]:
        """The gradient of the scaled loss and the statistics, from `piece` samples at a time."""
        leaf, scale = state["weights"].detach().requires_grad_(), self.optimiser.scale(state)

        def of(seen: Tensor, part: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
            loss, statistics, self.computed_in = self._evaluate(leaf, seen, part, numbers)
            return torch.autograd.grad(loss, leaf, scale[:, 0])[0], statistics.detach()

        if table.shape[2] <= piece:
            return of(observations, table, scale)
        total = table[:, -1].sum(dim=1, keepdim=True).clamp(min=1)
        gradient, statistics = torch.zeros_like(leaf), torch.zeros_like(scale)
        for seen, part in zip(observations.split(piece, 1), table.split(piece, 2), strict=True):
            share = part[:, -1].sum(dim=1, keepdim=True) / total
            more, means = of(seen.contiguous(), part.contiguous(), scale * share)
            gradient, statistics = gradient.add_(more), statistics + share * means
        return gradient, statistics

    def _forward(
        self, weights: Tensor, seen: Tensor, table: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor, torch.dtype]:
        heads = self._net.forward(weights.to(self.dtype), seen)
        widened = Heads(*(each.float() for each in heads if each is not None))
        return *self._loss(widened._replace(observations=seen), table, numbers), heads.outputs.dtype
