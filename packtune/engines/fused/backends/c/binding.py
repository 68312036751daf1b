"""The back end that computes PPO, and any MLP's forward pass, in the kernel ppo.c."""

import ctypes
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.compilers import Compiler, c_compiler
from packtune.engines.fused.backends.base import KernelBackend, Workload
from packtune.engines.fused.backends.c.building import load_kernel
from packtune.engines.fused.backends.c.structs import address, struct, struct_type
from packtune.engines.fused.backends.descent import GradientDescent, Loss
from packtune.engines.fused.backends.optimiser import Adam, Optimiser
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.reductions import Reductions
from packtune.engines.fused.state import Tensors

_Batch, _Numbers, _Adam = map(struct_type, ("Batch", "Numbers", "Adam"))
# The kernel's STATISTICS.
_STATISTICS = 5


class KernelReductions(Reductions):
    """Running sums in one C call, where torch needs calls for each step. The bits are torch's."""

    def __init__(self, kernel: ctypes.CDLL) -> None:
        self._kernel = kernel

    def accumulate(self, values: Tensor, decays: Tensor, backwards: bool = False) -> Tensor:
        arrays = [each.double().contiguous() for each in (values, decays)]
        out, as_floats = torch.empty_like(arrays[0]), values.dtype == torch.float32
        addresses = (address(each, torch.float64) for each in (*arrays, out))
        self._kernel.accumulate(*addresses, *values.shape, backwards, as_floats)
        return out.to(values.dtype)


class KernelMlp(StackedMlp):
    """A `StackedMlp` that acts and finds values in the kernel. Its weights' layout is the same."""

    def __init__(self, workload: Workload, compiler: Compiler, features: int) -> None:
        params, env = workload.params, workload.setup.env
        super().__init__(features, params.fcnet_hiddens, params.fcnet_activation, workload.heads)
        self.kernel = load_kernel(params.fcnet_activation, compiler)
        layers, free = self.split(torch.empty(1, self.size), 0)
        self.struct = struct(
            "Net",
            layers=len(layers),
            towers=self.towers,
            outputs=self.outputs,
            free_outputs=self.free_outputs,
            choices=len(env.choices),
            axes=env.axes,
            masked=params.action_mask,
            options=np.array(env.choices, np.int64),
            tower_size=self.size // self.towers,
            free_at=free.storage_offset(),
            width=(features, *(weight.shape[1] for weight, _ in layers)),
            weight_at=tuple(weight.storage_offset() for weight, _ in layers),
            bias_at=tuple(bias.storage_offset() for _, bias in layers),
        )
        self.scratch = torch.zeros(self.kernel.scratch_bytes(self.struct) // 4)

    def _heads(self, weights: Tensor, seen: Tensor, tower: int, first: int, last: int) -> Tensor:
        runs, samples, _ = seen.shape
        seen, out = seen.contiguous(), seen.new_empty(runs, last - first, samples)
        which = address(self.scratch), address(weights), runs, tower, first, last
        self.kernel.evaluate(self.struct, *which, address(seen), samples, address(out))
        return out

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        if weights.dtype != torch.float32:
            return super().policy(weights)
        if not self.free_outputs:
            return lambda seen: self._heads(weights, seen, 0, 0, self.outputs)
        _, free = self.split(weights, 0)
        return lambda seen: self._policy_outputs(
            self._heads(weights, seen, 0, 0, self.outputs), free
        )

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        head = self.outputs if self.shared else 0
        return self._heads(weights, observations, self.towers - 1, head, head + 1)[:, 0]


class KernelDescent(GradientDescent):
    """Takes a run's steps in one call of the kernel, which has PPO's loss and Adam built in."""

    _net: KernelMlp

    def steps(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        net, (runs, minibatches, size) = self._net, order.shape
        values = torch.cat([getattr(numbers, name) for name in _Numbers.names], dim=1).tolist()
        gradient, statistics = torch.empty(net.size), torch.empty(runs, _STATISTICS)
        self.computed_in = torch.float32
        for run in range(runs):
            net.kernel.descend(
                net.struct,
                address(net.scratch),
                address(state["weights"][run]),
                _Batch(address(observations[run]), address(table[run]), table.shape[2]),
                address(order[run], torch.int32),
                size,
                _Numbers(*values[run]),
                address(gradient),
                address(statistics[run]),
                minibatches,
                _Adam(**{name: address(state[name][run]) for name in Adam._fields}),
            )
        return statistics


class CBackend(KernelBackend):
    """The default for PPO with a float32 MLP on a CPU."""

    name = "kernel"
    losses: ClassVar = frozenset({"ppo"})
    net: KernelMlp

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        is_float_on_cpu = workload.params.precision == "fp32" and not workload.setup.on_gpu_path
        return is_float_on_cpu and super().suits(workload)

    def make_net(self) -> KernelMlp:
        self._compiler = c_compiler()
        net = KernelMlp(self.workload, self._compiler, self.workload.setup.env.observation_size)
        self.compiler, self.reductions = self._compiler.version, KernelReductions(net.kernel)
        return net

    def descent(self, loss: Loss, optimiser: Optimiser, dtype: torch.dtype) -> GradientDescent:
        return KernelDescent(self.net, loss, optimiser, dtype, self.workload.params.piece_rows)
