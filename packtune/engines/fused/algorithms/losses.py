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


def worse_of_clipped(values: Tensor, old: Tensor, targets: Tensor, limit: Tensor) -> Tensor:
    """V, or V held within `limit` of the old one if that is further from the target.

    Its squared error is the clipped value loss of OpenAI's PPO.
    """
    held = values.detach().clamp(old - limit, old + limit)
    return torch.where((held - targets).abs() > (values - targets).abs(), held, values)
