"""Adam, gradient clipping and loss scaling, each with its own state for each run."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.precision import FIRST_SCALE, STEPS_TO_GROW

BETA1, BETA2 = 0.9, 0.999


class Adam(NamedTuple):
    """Adam's state: its two moments [runs, size], and their bias corrections [runs, 1].

    `weight1` and `weight2` are 1 - beta^steps, kept by their recurrence.
    """

    mean: Tensor
    square: Tensor
    weight1: Tensor
    weight2: Tensor


def clip_by_norm(gradient: Tensor, limit: Tensor) -> Tensor:
    norm = (gradient * gradient).sum(dim=1, keepdim=True).sqrt()
    return gradient * torch.where(limit.isinf(), 1.0, (limit / (norm + 1e-6)).clamp(max=1))


def adam_step(weights: Tensor, gradient: Tensor, adam: Adam, lr: Tensor, epsilon: Tensor) -> None:
    """Take one step of `torch.optim.Adam` for every run, in place."""
    adam.mean.lerp_(gradient, 1 - BETA1)
    adam.square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
    adam.weight1.mul_(BETA1).add_(1 - BETA1)
    adam.weight2.mul_(BETA2).add_(1 - BETA2)
    root = adam.weight2.sqrt()
    weights.addcdiv_(
        adam.mean * (-lr * root / adam.weight1), adam.square.sqrt().add_(epsilon * root)
    )


class AdamGroup(NamedTuple):
    """One Adam, which moves the weights that `mask` picks, or all.

    `prefix` starts the names of its entries in the state. `rate` names its learning rate.
    """

    prefix: str = ""
    rate: str = "lr"
    mask: Tensor | None = None

    def adam(self, state: Tensors) -> Adam:
        return Adam(*(state[self.prefix + name] for name in Adam._fields))


class Optimiser(NamedTuple):
    """Applies the gradients of one loss. `prefix` starts the names of its `scale` and `streak`.

    Where it is `scaled`, `scale` multiplies the loss, and `streak` counts the steps since the last
    overflow. `clips` and `decays` say whether any run of the stack needs that done.
    """

    groups: Sequence[AdamGroup]
    prefix: str = ""
    scaled: bool = False
    clips: bool = True
    decays: bool = True

    def initial_state(self, size: int) -> Arrays:
        state = {
            f"{self.prefix}scale": [FIRST_SCALE if self.scaled else 1],
            f"{self.prefix}streak": [0],
        }
        arrays = {name: np.array(value, np.float32) for name, value in state.items()}
        for group in self.groups:
            for name, length in zip(Adam._fields, (size, size, 1, 1), strict=True):
                arrays[group.prefix + name] = np.zeros(length, np.float32)
        return arrays

    def scale(self, state: Tensors) -> Tensor:
        return state[f"{self.prefix}scale"]

    def step(self, state: Tensors, gradient: Tensor, numbers: Numbers) -> None:
        """From the gradient of the scaled loss: unscale, clip, decay, and move.

        A run whose gradient overflowed keeps its weights and moments, and halves its scale.
        """
        if not self.scaled:
            self._move(state, gradient, numbers)
            return
        scale, streak = self.scale(state), state[f"{self.prefix}streak"]
        finite = gradient.isfinite().all(dim=1, keepdim=True)
        kept = [state["weights"], *(each for group in self.groups for each in group.adam(state))]
        before = [tensor.clone() for tensor in kept]
        self._move(state, gradient / scale, numbers)
        for tensor, old in zip(kept, before, strict=True):
            tensor.copy_(torch.where(finite, tensor, old))
        longer = torch.where(finite, streak + 1, 0.0)
        grown = longer >= STEPS_TO_GROW
        scale.mul_(torch.where(finite, torch.where(grown, 2.0, 1.0), 0.5))
        streak.copy_(torch.where(grown, 0.0, longer))

    def _move(self, state: Tensors, gradient: Tensor, numbers: Numbers) -> None:
        weights = state["weights"]
        gradient = clip_by_norm(gradient, numbers.grad_clip) if self.clips else gradient
        gradient = gradient + numbers.weight_decay * weights if self.decays else gradient
        for group in self.groups:
            own = gradient if group.mask is None else gradient * group.mask
            rate = getattr(numbers, group.rate)
            adam_step(weights, own, group.adam(state), rate, numbers.adam_epsilon)
