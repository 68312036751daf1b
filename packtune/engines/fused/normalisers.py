"""Running normalisation of observations and rewards, separate for each run."""

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.reductions import IN_TORCH, Reductions

LIMIT = 10.0
_EPSILON = 1e-8


def initial_moments(features: int) -> np.ndarray:
    """The running statistics before any sample, as [3, features]: count, mean and variance."""
    return np.array([[1e-4], [0.0], [1.0]]).repeat(features, axis=1)


def add_to_moments(
    moments: Tensor,
    samples: Tensor,
    weights: Tensor | None = None,
    reductions: Reductions = IN_TORCH,
) -> None:
    """Merge samples [runs, features, N] into moments [runs, 3, features] (Chan et al. 1979)."""
    count, mean, variance = moments.unbind(1)
    samples = samples.double().contiguous()
    weights = torch.ones_like(samples) if weights is None else weights.double()
    added = weights.sum(dim=2)
    added_mean = reductions.sum(samples * weights, 2) / added.clamp(min=1)
    centred = (samples - added_mean[:, :, None]) * weights
    total, shift = count + added, added_mean - mean
    squares = (
        variance * count
        + reductions.sum(centred * centred, 2)
        + shift * shift * count * added / total
    )
    moments.copy_(torch.stack([total, mean + shift * added / total, squares / total], dim=1))


def normalised_observations(moments: Tensor, observations: Tensor) -> Tensor:
    """Standardise observations [runs, envs, features] by each run's moments, and clip them."""
    scaled = (observations - moments[:, 1:2]) / (moments[:, 2:3] + _EPSILON).sqrt()
    return scaled.clamp(-LIMIT, LIMIT).float()


def normalised_rewards(
    moments: Tensor,
    returns: Tensor,
    rewards: Tensor,
    done: Tensor,
    real: Tensor,
    gamma: Tensor,
    reductions: Reductions = IN_TORCH,
) -> Tensor:
    """Divide rewards by the running standard deviation of the discounted return.

    That return is G[t] = gamma G[t-1] + r[t]. `rewards`, `done` and `real` are [runs, T, envs].
    Updates `moments` and each env's G in `returns`, which starts anew after `done`.
    """
    carried = torch.cat([torch.ones_like(done[:, :1]), ~done[:, :-1]], dim=1)
    decays = torch.where(real, gamma[:, :, None], 1.0) * carried
    added = torch.where(real, rewards, 0.0)
    added[:, 0] += returns * decays[:, 0]
    seen = reductions.accumulate(added, decays)
    returns.copy_(torch.where(done[:, -1], 0.0, seen[:, -1]))
    add_to_moments(moments, seen.flatten(1)[:, None], real.flatten(1)[:, None], reductions)
    return (rewards / (moments[:, 2:3] + _EPSILON).sqrt()).float()
