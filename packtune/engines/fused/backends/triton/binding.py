"""The net, descent and sums that hand their work to the kernels. Importing this imports Triton."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from packtune.engines.fused.backends.base import Workload
from packtune.engines.fused.backends.descent import GradientDescent
from packtune.engines.fused.backends.optimiser import Adam
from packtune.engines.fused.backends.triton import layers, ppo, reductions
from packtune.engines.fused.backends.triton.shapes import (
    BLOCKS,
    CHUNK,
    LAUNCH,
    NO_WGMMA,
    PRODUCTS,
    net_table,
    scratch_rows,
)
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.reductions import Reductions
from packtune.engines.fused.state import Tensors
from packtune.process_state import environment

COMPILER = f"Triton {triton.__version__}"
# The most programs that share one run's forward pass. Each needs scratch memory of its own.
_LANES = 4


@contextlib.contextmanager
def form(wgmma: bool) -> Iterator[dict[str, Any]]:
    """Gives the keywords for a launch in this block, which may use Hopper's `wgmma` or not.

    Triton reads its variable whenever it compiles, which any launch may do. Its cache in memory
    ignores variables, so the kernels also take the form as a constant, which they never read.
    """
    with environment({} if wgmma else {NO_WGMMA: "1"}):
        yield LAUNCH | {"WGMMA": wgmma}


class TritonMlp(StackedMlp):
    """A `StackedMlp` that acts and finds values in a kernel. Its weights' layout is the same."""

    def __init__(self, workload: Workload, wgmma: bool) -> None:
        params, features = workload.params, workload.setup.env.observation_size
        super().__init__(features, params.fcnet_hiddens, params.fcnet_activation, workload.heads)
        self.activation, self.precision = params.fcnet_activation, params.precision
        self.wgmma = wgmma
        self.is_gaussian = workload.setup.env.actions == "continuous"
        self.table = torch.tensor(net_table(self), dtype=torch.int32, device=workload.setup.device)
        self.scratch_size = scratch_rows(self) * CHUNK

    def product(self, dtype: torch.dtype) -> str:
        """The `PRECISION` for weights of this dtype. As in torch, tf32 applies to acting too."""
        if dtype == torch.bfloat16:
            return PRODUCTS["bf16"]
        return PRODUCTS["tf32" if self.precision == "tf32" else "fp32"]

    def _heads(
        self, weights: Tensor, seen: Tensor, dtype: torch.dtype, tower: int, first: int, last: int
    ) -> Tensor:
        runs, samples, _ = seen.shape
        block = next((each for each in BLOCKS if samples <= each), BLOCKS[-1])
        lanes = min(triton.cdiv(samples, block), _LANES)
        out = weights.new_empty(runs, last - first, samples)
        scratch = weights.new_empty(runs, lanes, self.scratch_size)
        with form(self.wgmma) as launch:
            layers.evaluate[runs, lanes](
                *(self.table, weights, seen.contiguous(), out, scratch),
                *(samples, tower, first, last, self.activation, self.product(dtype), block),
                **launch,
            )
        return out.to(dtype)

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        free, widened = self.split(weights, 0)[1], weights.float()
        return lambda seen: self._policy_outputs(
            self._heads(widened, seen, weights.dtype, 0, 0, self.outputs), free
        )

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        head = self.outputs if self.shared else 0
        which = self.towers - 1, head, head + 1
        return self._heads(weights.float(), observations, weights.dtype, *which)[:, 0]


class TritonDescent(GradientDescent):
    """Takes all steps of all runs in one launch of the kernel, which has PPO's loss and Adam."""

    _net: TritonMlp

    def steps(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        net, weights, (runs, minibatches, size) = self._net, state["weights"], order.shape
        own = torch.cat([getattr(numbers, name) for name in ppo.NUMBERS], dim=1)
        statistics = weights.new_empty(runs, ppo.STATISTICS.value)
        self.computed_in = self.dtype
        with form(net.wgmma) as launch:
            ppo.descend[(runs,)](
                *(net.table, weights, *(state[name] for name in Adam._fields)),
                *(torch.zeros_like(weights), weights.new_zeros(runs, 2, net.scratch_size)),
                *(observations.contiguous(), observations.shape[1]),
                *(table.contiguous(), *table.shape[1:], order.contiguous(), minibatches, size),
                *(own, statistics, net.activation, net.product(self.dtype), net.is_gaussian),
                **launch,
            )
        return statistics


class TritonReductions(Reductions):
    def sum(self, values: Tensor, dim: int, keepdim: bool = False) -> Tensor:
        if dim == values.ndim - 1:
            out, length = values.new_empty(values.shape[:-1]), values.shape[-1]
            reductions.sum_rows[(out.numel(),)](values.contiguous(), out, length, **LAUNCH)
        else:  # Any other axis is short: it counts a policy's outputs.
            out = functools.reduce(torch.add, values.unbind(dim))
        return out.unsqueeze(dim) if keepdim else out

    def accumulate(self, values: Tensor, decays: Tensor, backwards: bool = False) -> Tensor:
        values, (runs, steps, columns) = values.contiguous(), values.shape
        out, blocks = torch.empty_like(values), triton.cdiv(columns, reductions.COLUMNS.value)
        reductions.accumulate[runs, blocks](
            values, decays.to(values.dtype).contiguous(), out, steps, columns, backwards, **LAUNCH
        )
        return out
