"""The back end that computes PPO, and any net's passes, in the kernel ppo.c."""

import ctypes
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from packtune.engines.compilers import Compiler, c_compiler
from packtune.engines.fused.backends.base import KernelBackend, Workload
from packtune.engines.fused.backends.c.building import load_kernel
from packtune.engines.fused.backends.c.nets import KernelNet, in_kernel, with_free_outputs
from packtune.engines.fused.backends.c.structs import address, struct, struct_type
from packtune.engines.fused.backends.descent import (
    GradientDescent,
    Loss,
    in_turn,
    minibatches,
    with_mean,
)
from packtune.engines.fused.backends.optimiser import Adam, Optimiser
from packtune.engines.fused.nets.base import TWIN_HEADS, Heads, Net
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.rates import suits_c_kernel
from packtune.engines.fused.reductions import Reductions
from packtune.engines.fused.state import Tensors
from packtune.hyperparameters.groups.off_policy import ReplayParams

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


class KernelOptimiser(Optimiser):
    """Clips, decays and moves all of a net's weights in one call of the kernel."""

    kernel: ctypes.CDLL

    def _move(self, state: Tensors, gradient: Tensor, numbers: Numbers) -> None:
        (group,), (runs, size) = self.groups, gradient.shape
        rates = (
            getattr(numbers, group.rate),
            numbers.adam_epsilon,
            numbers.weight_decay if self.decays else torch.zeros(runs, 1),
            numbers.grad_clip if self.clips else torch.full((runs, 1), torch.inf),
        )
        table, gradient = torch.cat(rates, dim=1), gradient.contiguous()
        adam = struct("Adam", **group.adam(state)._asdict())
        arrays = address(state["weights"]), address(gradient), runs, size
        self.kernel.move_all(*arrays, adam, address(table))


class KernelDescent(GradientDescent):
    """Takes all runs' steps in one call of the kernel, which has PPO's loss and Adam built in.

    A user's `extra` term needs a call for each minibatch, and torch for its slopes by the heads.
    """

    _net: Any
    extra: Loss | None = None

    def steps(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        return self._descend(state, observations, table, order, order, numbers)

    def steps_on_picked(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        if self.extra:
            return super().steps_on_picked(state, observations, table, order, numbers)
        return self._descend(state, observations, table, order, in_turn(order), numbers)

    def _descend(
        self,
        state: Tensors,
        observations: Tensor,
        table: Tensor,
        order: Tensor,
        table_order: Tensor,
        numbers: Numbers,
    ) -> Tensor:
        net: KernelNet = self._net
        (runs, count, size), statistics = order.shape, torch.empty(len(order), _STATISTICS)
        descent = struct(
            "Descent",
            runs=runs,
            minibatches=count,
            size=size,
            in_bfloat16=self.dtype == torch.bfloat16,
            entry=observations.element_size(),
            observed=observations.shape[1],
            rows=table.shape[1],
            columns=table.shape[2],
            observations=observations.contiguous(),
            table=table.contiguous(),
            order=order.contiguous(),
            table_order=table_order.contiguous(),
            numbers=torch.cat([getattr(numbers, n) for n in struct_type("Numbers").names], dim=1),
            adam=struct("Adam", **{name: state[name] for name in Adam._fields}),
            weights=state["weights"],
            gradient=torch.empty(net.size),
            statistics=statistics,
        )
        self.computed_in = self.dtype
        if not self.extra:
            net.kernel.descend(net.struct, address(net.scratch), descent)
            return statistics
        descent.minibatches = 1
        for rows, seen, columns in minibatches(observations, table, order):
            slopes, free, mean = self._extra_slopes(state["weights"], seen, columns, numbers)
            descent.order = descent.table_order = address(rows, torch.int32)
            descent.more_slopes, descent.more_free = address(slopes), address(free)
            net.kernel.descend(net.struct, address(net.scratch), descent)
        return with_mean(statistics, mean)

    def _extra_slopes(
        self, weights: Tensor, seen: Tensor, table: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The term's gradients by the heads and by the free outputs, and its statistic."""
        assert self.extra
        net: KernelNet = self._net
        heads = net.heads(weights, seen, None, self.dtype == torch.bfloat16).requires_grad_()
        free = net.free_weights(weights).clone().requires_grad_()
        outputs = with_free_outputs(heads, free)
        term, mean = self.extra(Heads(outputs, heads[:, -1], observations=seen), table, numbers)
        by_heads, by_free = torch.autograd.grad(term.sum(), (heads, free), materialize_grads=True)
        return by_heads.contiguous(), by_free.contiguous(), mean.detach()


class CBackend(KernelBackend):
    """The default for PPO on a CPU. Of a loss that the user has replaced, it computes the rest."""

    name = "kernel"
    losses: ClassVar = frozenset({"ppo"})
    is_off_policy: ClassVar[bool] = False
    net: Any

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        params, setup = workload.params, workload.setup
        is_users = workload.is_users and isinstance(params, ReplayParams) == cls.is_off_policy
        has_loss = is_users or super().suits(workload)
        return has_loss and suits_c_kernel(params, setup.env) and not setup.on_gpu_path

    @cached_property
    def _c_compiler(self) -> Compiler:
        return c_compiler()

    def load(self, name: str) -> ctypes.CDLL:
        compiler, params = self._c_compiler, self.workload.params
        on_images = bool(self.workload.setup.env.images) and not params.is_all_mlp
        self.compiler = compiler.version
        return load_kernel(name, compiler, params.precision == "bf16-mixed", on_images)

    def make_net(self) -> Net:
        workload, self._kernel = self.workload, self.load("ppo")
        self.reductions, features = (
            KernelReductions(self._kernel),
            workload.setup.env.observation_size,
        )
        return in_kernel(super().make_net(), workload, workload.heads, features, self._kernel)

    @cached_property
    def critics(self) -> Any:
        features = self.workload.setup.env.observation_size + self.workload.setup.env.axes
        return in_kernel(super().critics, self.workload, TWIN_HEADS, features, self._kernel)

    def optimiser(self, plain: Optimiser) -> Optimiser:
        optimiser = KernelOptimiser(*plain)
        optimiser.kernel = self._kernel
        return optimiser

    def descent(self, loss: Loss, optimiser: Optimiser, dtype: torch.dtype) -> GradientDescent:
        if not self.workload.losses:
            return super().descent(loss, self.optimiser(optimiser), dtype)
        descent = KernelDescent(self.net, loss, optimiser, dtype, self.workload.params.piece_rows)
        descent.extra = self.workload.extra_loss
        return descent
