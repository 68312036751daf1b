"""One step down a loss. Every phase of every algorithm takes its steps here."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor

from packtune.search_spaces.parameters import Params
from packtune.sweeps.devices import DTYPES
from packtune.sweeps.engines.fused.model import Heads, Model
from packtune.sweeps.engines.fused.numbers import Numbers
from packtune.sweeps.engines.fused.optimiser import Group, Optimiser, Tensors

Loss = Callable[[Heads, Tensor, Numbers, Tensor], tuple[Tensor, Tensor]]
"""(heads, table, numbers, KL coefficient) -> (loss [runs], statistics [runs, k]).

Both are weighted means. A table is [runs, columns, samples], and its last column holds the weights.
"""


class Descent:
    """`stack` holds the parameters of each run. The nets alone compute in half precision."""

    def __init__(
        self,
        stack: Sequence[Params],
        model: Model,
        loss: Loss,
        phase: Literal["", "aux_"],
        device: torch.device,
    ) -> None:
        params, self._model, self._loss = stack[0], model, loss
        self.dtype = DTYPES[params[f"{phase}precision"]]
        groups = [Group()]
        if params.get("optimizers", "single") != "single":
            of_value = model.value_weights().to(device)
            groups = [Group(phase, (~of_value).float()), Group("value_", of_value.float())]
        self.optimiser = Optimiser(
            groups,
            phase,
            scaled=self.dtype == torch.float16,
            clips=any(each["grad_clip"] for each in stack),
            decays=any(each["weight_decay"] for each in stack),
        )
        self._assess, self._move = self._forward, self.optimiser.step
        self.computed_in: torch.dtype | None = None

    def compile_with(
        self, compiler: Callable[[Callable[..., object]], Callable[..., object]]
    ) -> None:
        self._assess, self._move = compiler(self._assess), compiler(self._move)  # type: ignore[assignment]

    def _forward(
        self, weights: Tensor, seen: Tensor, table: Tensor, numbers: Numbers, kl_coeff: Tensor
    ) -> tuple[Tensor, Tensor, torch.dtype]:
        heads = self._model.forward(weights.to(self.dtype), seen)
        widened = Heads(*(each.float() for each in heads if each is not None))
        return *self._loss(widened, table, numbers, kl_coeff), heads.outputs.dtype

    def gradient(
        self, state: Tensors, observations: Tensor, table: Tensor, numbers: Numbers, piece: int
    ) -> tuple[Tensor, Tensor]:
        """-> (gradient of the scaled loss, statistics), summed from `piece` samples at a time."""
        leaf, scale = state["weights"].detach().requires_grad_(), self.optimiser.scale(state)

        def of(seen: Tensor, part: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
            loss, statistics, self.computed_in = self._assess(
                leaf, seen, part, numbers, state["kl_coeff"]
            )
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

    def step(
        self, state: Tensors, observations: Tensor, table: Tensor, numbers: Numbers, piece: int
    ) -> Tensor:
        gradient, statistics = self.gradient(state, observations, table, numbers, piece)
        self._move(state, gradient, numbers)
        return statistics
