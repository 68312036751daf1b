"""Adam, gradient clipping and loss scaling, each with its own state for each run."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
FIRST_SCALE, STEPS_TO_GROW = 2.0**16, 2000


class Adam(NamedTuple):
    """`mean` and `square` are [runs, size]; the rest [runs, 1].

    `weight1` and `weight2` are the bias corrections 1 - beta^steps, kept by their recurrence.
    `scale` multiplies the loss under float16, and `streak` counts steps since it overflowed.
    """

    mean: Tensor
    square: Tensor
    weight1: Tensor
    weight2: Tensor
    scale: Tensor
    streak: Tensor


def initial_adam(size: int, scaled: bool) -> dict[str, np.ndarray]:
    state = {name: np.zeros(1, np.float32) for name in Adam._fields}
    state["scale"] += FIRST_SCALE if scaled else 1
    return state | {name: np.zeros(size, np.float32) for name in ("mean", "square")}


def clip_by_norm(gradient: Tensor, limit: Tensor) -> Tensor:
    norm = (gradient * gradient).sum(dim=1, keepdim=True).sqrt()
    return gradient * torch.where(limit.isinf(), 1.0, (limit / (norm + 1e-6)).clamp(max=1))


def adam_step(weights: Tensor, gradient: Tensor, adam: Adam, lr: Tensor) -> None:
    """torch's Adam, in place."""
    adam.mean.lerp_(gradient, 1 - BETA1)
    adam.square.mul_(BETA2).addcmul_(gradient, gradient, value=1 - BETA2)
    adam.weight1.mul_(BETA1).add_(1 - BETA1)
    adam.weight2.mul_(BETA2).add_(1 - BETA2)
    root = adam.weight2.sqrt()
    weights.addcdiv_(
        adam.mean * (-lr * root / adam.weight1), adam.square.sqrt().add_(EPSILON * root)
    )


def scaled_step(weights: Tensor, gradient: Tensor, adam: Adam, lr: Tensor, limit: Tensor) -> None:
    """A step from the gradient of a scaled loss: unscale, then clip.

    A run whose gradient overflowed keeps its weights and moments, and halves its scale.
    """
    finite = gradient.isfinite().all(dim=1, keepdim=True)
    kept = (weights, adam.mean, adam.square, adam.weight1, adam.weight2)
    before = [tensor.clone() for tensor in kept]
    adam_step(weights, clip_by_norm(gradient / adam.scale, limit), adam, lr)
    for tensor, old in zip(kept, before, strict=True):
        tensor.copy_(torch.where(finite, tensor, old))
    streak = torch.where(finite, adam.streak + 1, 0.0)
    grown = streak >= STEPS_TO_GROW
    adam.scale.mul_(torch.where(finite, torch.where(grown, 2.0, 1.0), 0.5))
    adam.streak.copy_(torch.where(grown, 0.0, streak))
