"""The two Q nets of an algorithm with continuous actions."""

import torch
from torch import Tensor

from packtune.engines.fused.nets.base import HeadLayout, Net

TWIN_HEADS = HeadLayout(outputs=1)
"""Two towers with one head each. Their input is an observation followed by an action."""


def twin_values(net: Net, weights: Tensor, seen: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
    """Each critic's Q [runs, samples], of `actions` [runs, axes, samples] within [-1, 1]."""
    heads = net.forward(weights, torch.cat([seen, actions.mT], dim=2))
    return heads.outputs[:, 0].float(), heads.values.float()
