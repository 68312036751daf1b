"""RLlib's PPO loss, for each run of a stack."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.numbers import Numbers


class Targets(NamedTuple):
    """What the loss knows of each sample: [runs, k, samples], with k = 1 for the last four.

    `weight` is 0 for a step that only reset its env, and for padding.
    """

    actions: Tensor
    old: Tensor
    old_log_prob: Tensor
    advantage: Tensor
    value: Tensor
    weight: Tensor


STATISTICS = ("total_loss", "policy_loss", "vf_loss", "entropy", "kl")


def ppo_loss(
    distribution: Distribution,
    outputs: Tensor,
    values: Tensor,
    targets: Targets,
    numbers: Numbers,
    kl_coeff: Tensor,
) -> tuple[Tensor, Tensor]:
    """-> (loss [runs], STATISTICS [runs, 5]), as weighted means over samples of

        -min(A r, A clip(r, 1 - e, 1 + e)) + c_v min((V - target)^2, vf_clip) - c_e H + c_kl KL

    where r is the ratio of new to old probability. Note that `vf_clip_param` caps the squared
    error, so a sample whose error is above its root teaches the value net nothing.
    """
    new = distribution.assess(distribution.canonical(outputs), targets.old, targets.actions)
    advantage, weight = targets.advantage[:, 0], targets.weight[:, 0]
    ratio = (new.log_prob - targets.old_log_prob[:, 0]).exp()
    clipped = ratio.clamp(1 - numbers.clip_param, 1 + numbers.clip_param)
    policy_loss = -torch.minimum(advantage * ratio, advantage * clipped)
    error = values - targets.value[:, 0]
    vf_loss = (error * error).clamp(max=numbers.vf_clip_param)
    total = (
        policy_loss
        + numbers.vf_loss_coeff * vf_loss
        - numbers.entropy_coeff * new.entropy
        + kl_coeff * new.kl
    )
    weight = weight / weight.sum(dim=1, keepdim=True).clamp(min=1)
    with torch.no_grad():
        terms = torch.stack([total, policy_loss, vf_loss, new.entropy, new.kl], dim=1)
        statistics = (terms * weight[:, None]).sum(dim=2)
    return (total * weight).sum(dim=1), statistics


def adapted_kl_coeff(kl_coeff: Tensor, kl: Tensor, target: Tensor) -> Tensor:
    """x 1.5 above twice the target, x 0.5 below half of it."""
    return kl_coeff * torch.where(kl > 2 * target, 1.5, torch.where(kl < 0.5 * target, 0.5, 1.0))
