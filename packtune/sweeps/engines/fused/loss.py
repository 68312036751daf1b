"""RLlib's PPO loss and PPG's auxiliary loss, for each run of a stack."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.model import Heads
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

    @staticmethod
    def of(table: Tensor, outputs: int) -> "Targets":
        """From the fields joined along their second axis."""
        return Targets(*table.split([table.shape[1] - outputs - 4, outputs, 1, 1, 1, 1], dim=1))


STATISTICS = ("total_loss", "policy_loss", "vf_loss", "entropy", "kl")
AUXILIARY_STATISTICS = ("aux_loss", "aux_kl", "aux_vf_loss", "aux_true_vf_loss")


def _means(terms: list[Tensor], weight: Tensor) -> tuple[Tensor, Tensor]:
    """Weighted, over the samples. -> (the first term's [runs], all of them [runs, terms])."""
    weight = weight / weight.sum(dim=1, keepdim=True).clamp(min=1)
    with torch.no_grad():
        statistics = (torch.stack(terms, dim=1) * weight[:, None]).sum(dim=2)
    return (terms[0] * weight).sum(dim=1), statistics


def _squared_error(values: Tensor, targets: Tensor, numbers: Numbers) -> Tensor:
    error = values - targets
    return (error * error).clamp(max=numbers.vf_clip_param)


def ppo_loss(
    distribution: Distribution,
    heads: Heads,
    table: Tensor,
    numbers: Numbers,
    kl_coeff: Tensor,
) -> tuple[Tensor, Tensor]:
    """-> (loss [runs], STATISTICS [runs, 5]), as weighted means over samples of

        -min(A r, A clip(r, 1 - e, 1 + e)) + c_v min((V - target)^2, vf_clip) - c_e H + c_kl KL

    where r is the ratio of new to old probability. Note that `vf_clip_param` caps the squared
    error, so a sample whose error is above its root teaches the value net nothing.
    """
    targets = Targets.of(table, distribution.outputs)
    new = distribution.assess(distribution.canonical(heads.outputs), targets.old, targets.actions)
    advantage = targets.advantage[:, 0]
    ratio = (new.log_prob - targets.old_log_prob[:, 0]).exp()
    clipped = ratio.clamp(1 - numbers.clip_param, 1 + numbers.clip_param)
    policy_loss = -torch.minimum(advantage * ratio, advantage * clipped)
    vf_loss = _squared_error(heads.values, targets.value[:, 0], numbers)
    total = (
        policy_loss
        + numbers.vf_loss_coeff * vf_loss
        - numbers.entropy_coeff * new.entropy
        + kl_coeff * new.kl
    )
    return _means([total, policy_loss, vf_loss, new.entropy, new.kl], targets.weight[:, 0])


def auxiliary_loss(
    distribution: Distribution, heads: Heads, table: Tensor, numbers: Numbers, kl_coeff: Tensor
) -> tuple[Tensor, Tensor]:
    """-> (loss [runs], AUXILIARY_STATISTICS [runs, 4]), as weighted means over samples of

        KL(old || new) + (V_aux - target)^2 / 2 + (V - target)^2 / 2

    `table` holds the old canonical outputs, the target and the weight.
    """
    assert heads.auxiliary_values is not None
    old, target, weight = table[:, :-2], table[:, -2], table[:, -1]
    kl = distribution.kl(distribution.canonical(heads.outputs), old)
    auxiliary = _squared_error(heads.auxiliary_values, target, numbers)
    true = _squared_error(heads.values, target, numbers)
    return _means([kl + 0.5 * (auxiliary + true), kl, auxiliary, true], weight)


def adapted_kl_coeff(kl_coeff: Tensor, kl: Tensor, target: Tensor) -> Tensor:
    """x 1.5 above twice the target, x 0.5 below half of it."""
    return kl_coeff * torch.where(kl > 2 * target, 1.5, torch.where(kl < 0.5 * target, 0.5, 1.0))
