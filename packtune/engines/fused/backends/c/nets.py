"""Nets whose passes run in the kernel, on the same flat weights as their torch forms."""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.backends.base import Unsuited, Workload
from packtune.engines.fused.backends.c.layers import layers_of_mlp
from packtune.engines.fused.backends.c.structs import address, struct
from packtune.engines.fused.backends.c.tracing import trace
from packtune.engines.fused.nets.base import HeadLayout, Heads, Net
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.nets.module import ModuleNet


class KernelNet:
    """Replaces the passes of a `Net`, which keeps its first weights and their names.

    Given weights in bfloat16, it multiplies in that and sums in float32.
    """

    size: int
    kernel: ctypes.CDLL
    struct: Any
    scratch: Tensor

    def _pass(self, weights: Tensor, seen: Tensor, heads: Tensor, in_bfloat16: bool) -> Any:
        runs, samples, _ = seen.shape
        seen = seen.detach() if seen.dtype == torch.uint8 else seen.detach().float()
        return struct(
            "Pass",
            runs=runs,
            samples=samples,
            in_bfloat16=in_bfloat16 or weights.dtype == torch.bfloat16,
            entry=seen.element_size(),
            weights=weights.detach().float().contiguous(),
            observations=seen.contiguous(),
            heads=heads,
        )

    def heads(
        self, weights: Tensor, seen: Tensor, tower: int | None = None, in_bfloat16: bool = False
    ) -> Tensor:
        """The policy's outputs and then the value, [runs, outputs + 1, samples], with no gradient.

        With a `tower`, only its own are written.
        """
        heads = torch.empty(len(seen), self.struct.outputs + 1, seen.shape[1])
        towers = (0, self.struct.towers - 1) if tower is None else (tower, tower)
        pass_ = self._pass(weights, seen, heads, in_bfloat16)
        self.kernel.evaluate(self.struct, address(self.scratch), pass_, *towers)
        return heads

    def pulled_back(
        self, weights: Tensor, seen: Tensor, slopes: Tensor, of_weights: bool, of_seen: bool
    ) -> tuple[Tensor | None, Tensor | None]:
        """From a loss's slopes by the `heads`, its gradients by the weights and the features."""
        inputs = seen.shape[2] if of_seen else 0
        by_weights = torch.zeros(weights.shape) if of_weights else None
        by_seen = torch.zeros(len(seen), inputs, seen.shape[1])
        pass_ = self._pass(weights, seen, slopes.contiguous(), False)
        outputs = (
            by_weights if by_weights is None else address(by_weights),
            inputs,
            address(by_seen),
        )
        self.kernel.pull_back(self.struct, address(self.scratch), pass_, *outputs)
        if of_seen and self.struct.scales:
            by_seen *= torch.from_numpy(self.struct.kept_alive["scales"])[:, None]
        return by_weights, by_seen.mT if of_seen else None

    def free_weights(self, weights: Tensor) -> Tensor:
        """The log deviations that are weights, as a view [runs, any number]."""
        return weights.narrow(1, self.struct.free_at, self.struct.free_outputs)

    def forward(self, weights: Tensor, observations: Tensor) -> Heads:
        heads = _Passes.apply(self, weights, observations).to(weights.dtype)
        return Heads(with_free_outputs(heads, self.free_weights(weights)), heads[:, -1])

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        if weights.dtype != torch.float32:
            return super().policy(weights)  # type: ignore[misc]
        free = self.free_weights(weights)
        return lambda seen: with_free_outputs(self.heads(weights, seen, 0), free)

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        return self.heads(weights, observations, self.struct.towers - 1)[:, -1]


def with_free_outputs(heads: Tensor, free: Tensor) -> Tensor:
    """All of the policy's outputs, from a `KernelNet`'s `heads` and `free_weights`."""
    if not free.shape[1]:
        return heads[:, :-1]
    return torch.cat([heads[:, :-1], free[:, :, None].expand(-1, -1, heads.shape[2])], dim=1)


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, net: KernelNet, weights: Tensor, seen: Tensor) -> Tensor:
        ctx.net = net
        ctx.save_for_backward(weights, seen)
        return net.heads(weights, seen)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, slopes: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.net.pulled_back(*ctx.saved_tensors, slopes, *ctx.needs_input_grad[1:])


def in_kernel(
    net: Net, workload: Workload, heads: HeadLayout, features: int, kernel: ctypes.CDLL
) -> Any:
    """A copy of `net` that is also a `KernelNet`. Raises Unsuited if the kernel lacks a layer."""
    params, env = workload.params, workload.setup.env
    if isinstance(net, StackedMlp):
        layers = layers_of_mlp(net, params.fcnet_activation)
    else:
        assert isinstance(net, ModuleNet)
        layers = trace(net.of_one_run, net.size, features, heads)
    made: Any = object.__new__(type(f"Kernel{type(net).__name__}", (KernelNet, type(net)), {}))
    vars(made).update(vars(net), kernel=kernel)
    made.struct = layers.struct(
        net.size,
        choices=len(env.choices),
        axes=env.axes,
        masked=params.action_mask,
        options=np.array(env.choices, np.int64),
    )
    made.scratch = torch.zeros(kernel.scratch_bytes(made.struct) // 4)
    if isinstance(net, ModuleNet) and ":" in f"{params.model}{params.critic}":
        _require_same_gradients(made, net, features)
    return made


def _require_same_gradients(ours: KernelNet, net: ModuleNet, features: int) -> None:
    """A trace shows only the way forwards. A module may change the way back, as by a hook."""
    generator = np.random.default_rng(0)
    row = net.initial(generator) + 0.01 * generator.standard_normal(net.size, np.float32)
    weights = torch.from_numpy(row).requires_grad_()
    seen = torch.from_numpy(generator.standard_normal((4, features), np.float32))
    gradients: list[Tensor] = []
    with torch.enable_grad():
        for outputs, values, *_ in (
            net.of_one_run(weights, seen),
            ours.forward(weights[None], seen[None]),
        ):
            gradients += torch.autograd.grad((outputs + 1).sin().sum() + values.sum(), weights)
    expected, found = gradients
    if not torch.allclose(found, expected, rtol=1e-2, atol=1e-4 * float(expected.abs().max())):
        raise Unsuited("the C kernel finds other gradients for the model than torch does")
