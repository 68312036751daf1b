"""Pieces from which the algorithms build their losses."""

import torch
from torch import Tensor


def weighted_means(terms: list[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
    """Average terms [runs, samples] as a `Loss` returns them. The first term is the loss itself."""
    weight = weight / weight.sum(dim=1, keepdim=True).clamp(min=1)
    with torch.no_grad():
        statistics = (torch.stack(terms, dim=1) * weight[:, None]).sum(dim=2)
    return (terms[0] * weight).sum(dim=1), statistics


def capped_squared_error(values: Tensor, targets: Tensor, cap: Tensor) -> Tensor:
    """min((V - target)^2, cap), as in RLlib. A sample above the cap teaches the net nothing."""
    error = values - targets
    return (error * error).clamp(max=cap)
