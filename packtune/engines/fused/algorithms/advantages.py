"""Generalised advantage estimation (Schulman et al. 2015)."""

import torch
from torch import Tensor

from packtune.engines.fused.reductions import IN_TORCH, Reductions


def advantages(
    rewards: Tensor,
    values: Tensor,
    terminated: Tensor,
    done: Tensor,
    gamma: Tensor,
    lambda_: Tensor,
    reductions: Reductions = IN_TORCH,
) -> Tensor:
    """A[t] = r[t] + gamma V[t+1] (1 - terminated[t]) - V[t] + gamma lambda A[t+1] (1 - done[t]).

    rewards, terminated, done: [runs, T, envs]. values: [runs, T + 1, envs]. gamma, lambda_:
    [runs, 1]. An env resets on the step after an episode's last, so at a truncation V[t+1] is the
    value of the final observation. That reset step's own advantage means nothing, and no other
    step reads it.
    """
    gamma, lambda_ = gamma[:, :, None], lambda_[:, :, None]
    errors = rewards + gamma * torch.where(terminated, 0.0, values[:, 1:]) - values[:, :-1]
    return reductions.accumulate(errors, torch.where(done, 0.0, gamma * lambda_), backwards=True)


def standardised(
    values: Tensor, weights: Tensor, reductions: Reductions = IN_TORCH, unbiased: bool = False
) -> Tensor:
    """(x - mean) / max(deviation, 1e-4) for each run, over the samples of weight 1. [runs, N]."""
    count = weights.sum(dim=1, keepdim=True).clamp(min=1)
    centred = (values - reductions.sum(values * weights, 1, keepdim=True) / count) * weights
    count = (count - 1).clamp(min=1) if unbiased else count
    deviation = (reductions.sum(centred * centred, 1, keepdim=True) / count).sqrt()
    return centred / deviation.clamp(min=1e-4)
