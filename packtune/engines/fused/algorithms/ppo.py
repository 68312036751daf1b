"""Proximal policy optimisation (Schulman et al. 2017), with RLlib's loss.

backends/c/ppo.c and backends/triton/ppo.py compute the same loss by hand. A change goes there too.
"""

import itertools
from typing import ClassVar, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.advantages import advantages, standardised
from packtune.engines.fused.algorithms.base import ActingNet, Rollout
from packtune.engines.fused.algorithms.policy_gradient import (
    PolicyGradient,
    capped_squared_error,
    weighted_means,
    worse_of_clipped,
)
from packtune.engines.fused.backends.descent import picked
from packtune.engines.fused.nets.base import Heads
from packtune.engines.fused.nets.module import ModuleNet
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.algorithms.ppo import ProximalParams

Q = TypeVar("Q", bound=ProximalParams)
_LOSS_STATISTICS = ("total_loss", "policy_loss", "vf_loss", "entropy", "kl")


class Targets(NamedTuple):
    """The fixed inputs of PPO's loss, as [runs, k, samples], with k = 1 for the last five.

    `old` holds the canonical outputs of the policy that sampled. `weight` is 0 for a step that only
    reset its env.
    """

    actions: Tensor
    old: Tensor
    old_value: Tensor
    old_log_prob: Tensor
    advantage: Tensor
    value: Tensor
    weight: Tensor

    @staticmethod
    def of(table: Tensor, outputs: int) -> "Targets":
        """Split a table that holds the fields joined along their second axis."""
        return Targets(*table.split([table.shape[1] - outputs - 5, outputs, *[1] * 5], dim=1))


def adapted_kl_coeff(kl_coeff: Tensor, kl: Tensor, target: Tensor) -> Tensor:
    """RLlib's rule: x 1.5 above twice the target, x 0.5 below half of it."""
    return kl_coeff * torch.where(kl > 2 * target, 1.5, torch.where(kl < 0.5 * target, 0.5, 1.0))


class PPO(PolicyGradient[Q]):
    statistics = (*_LOSS_STATISTICS, "kl_coeff")
    losses: ClassVar = frozenset({"ppo"})
    kept_by_kernels = (*PolicyGradient.kept_by_kernels, "targets")

    def initial_state(self, params: Q, generator: np.random.Generator) -> Arrays:
        kl_coeff = np.array([params.kl_coeff if params.use_kl_loss else 0], np.float32)
        return super().initial_state(params, generator) | {"kl_coeff": kl_coeff}

    def acting_net(self, weights: Tensor) -> ActingNet:
        """With a shared CNN it also gives the values, which saves a second pass in `targets`."""
        is_reusable = self.params.vf_share_layers and weights.dtype == self.descent.dtype
        if is_reusable and isinstance(self.net, ModuleNet):
            return self.net.policy_and_values(weights)
        return super().acting_net(weights)

    def loss(self, heads: Heads, table: Tensor, numbers: Numbers) -> tuple[Tensor, Tensor]:
        """-min(A r, A clip(r, 1 - e, 1 + e)) + c_v min((V - target)^2, vf_clip) - c_e H + c_kl KL

        where r is the ratio of an action's new probability to its old one.
        """
        distribution = self.distribution
        targets = Targets.of(table, distribution.outputs)
        new = distribution.assess(
            self.canonical(heads.outputs, targets.old), targets.old, targets.actions
        )
        advantage = targets.advantage[:, 0]
        ratio = (new.log_prob - targets.old_log_prob[:, 0]).exp()
        clipped = ratio.clamp(1 - numbers.clip_param, 1 + numbers.clip_param)
        policy_loss = -torch.minimum(advantage * ratio, advantage * clipped)
        wanted, before = targets.value[:, 0], targets.old_value[:, 0]
        values = worse_of_clipped(heads.values, before, wanted, numbers.vf_change_limit)
        vf_loss = capped_squared_error(values, wanted, numbers.vf_clip_param)
        total = (
            policy_loss
            + numbers.vf_loss_coeff * vf_loss
            - numbers.entropy_coeff * new.entropy
            + numbers.kl_coeff * new.kl
        )
        return weighted_means(
            [total, policy_loss, vf_loss, new.entropy, new.kl], targets.weight[:, 0]
        )

    def learn(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor]:
        """Take all epochs. Returns the last minibatch's statistics, and the value targets."""
        params, outputs = self.params, self.distribution.outputs
        numbers = numbers._replace(kl_coeff=state["kl_coeff"])
        observations = rollout.observations.flatten(1, 2)
        known_values = rollout.outputs[:, outputs:].flatten(1)
        epochs = params.num_epochs
        estimated_at = range(epochs + 1) if params.recompute_advantages else (0, epochs)
        for first, last in itertools.pairwise(map(params.updates_in, estimated_at)):
            targets = self.targets(state, rollout, known_values, numbers)
            table = torch.cat(targets, dim=1).mT.contiguous()
            steps = self._standardising_steps if self._per_minibatch else self.descent.steps
            statistics = steps(state, observations, table, order[:, first:last], numbers)
            known_values = known_values[:, :0]  # The weights have moved on.
        kl = statistics[:, _LOSS_STATISTICS.index("kl"), None]
        state["kl_coeff"].copy_(adapted_kl_coeff(state["kl_coeff"], kl, numbers.kl_target))
        return torch.cat([statistics, state["kl_coeff"]], dim=1), targets.value[:, 0]

    @property
    def _per_minibatch(self) -> bool:
        return self.params.normalize_advantages and self.params.advantage_scope == "minibatch"

    def _standardising_steps(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        """As `descent.steps`, with the advantages standardised within each minibatch."""
        for epoch in order.split(self.params.updates_in(1), dim=1):
            seen, own = (picked(each, epoch.flatten(1)) for each in (observations, table))
            targets = Targets.of(own.mT, self.distribution.outputs)
            advantage, weight = (
                each.reshape(-1, epoch.shape[2]).contiguous()
                for each in (targets.advantage, targets.weight)
            )
            scaled = standardised(advantage, weight, self.backend.reductions, unbiased=True)
            targets.advantage.copy_(scaled.view(targets.advantage.shape))
            rows = torch.arange(own.shape[1], dtype=torch.int32, device=own.device)
            in_turn = rows.repeat(len(own)).view(epoch.shape)
            statistics = self.descent.steps(state, seen, own, in_turn, numbers)
        return statistics

    @torch.no_grad()
    def targets(
        self, state: Tensors, rollout: Rollout, known_values: Tensor, numbers: Numbers
    ) -> Targets:
        """Estimate a rollout's advantages and value targets under the current weights.

        `known_values` [runs, n] are those of the first n observations, found while acting.
        """
        weights, seen = state["weights"].to(self.descent.dtype), rollout.observations.flatten(1, 2)
        unknown = self.backend.values(weights, seen[:, known_values.shape[1] :]).float()
        values = torch.cat([known_values, unknown], dim=1).view(rollout.observations.shape[:3])
        terminated, ended = rollout.terminated, rollout.terminated | rollout.done
        reductions, rewards = self.backend.reductions, rollout.rewards
        if not self.params.bootstrap_truncated:
            terminated = ended
        elif FINAL in rollout.info:
            # The next observation is already another episode's, so the bootstrap joins the reward.
            finals = self.backend.values(weights, rollout.info[FINAL][:, 1:].flatten(1, 2)).float()
            bootstrap = (numbers.gamma * finals).view(rewards.shape)
            rewards, terminated = rewards + torch.where(ended & ~terminated, bootstrap, 0.0), ended
        advantage = advantages(
            rewards, values, terminated, ended, numbers.gamma, numbers.lambda_, reductions
        )
        value_targets, advantage = (advantage + values[:, :-1]).flatten(1), advantage.flatten(1)
        weight, distribution = rollout.real.flatten(1).float(), self.distribution
        if self.params.normalize_advantages and not self._per_minibatch:
            advantage = standardised(advantage, weight, reductions)
        actions = distribution.encode(rollout.actions.flatten(2))
        old = distribution.canonical(
            rollout.outputs[:, : distribution.outputs].flatten(2).contiguous()
        )
        old_value = values[:, :-1].flatten(1)
        columns = old_value, distribution.log_prob(old, actions), advantage, value_targets, weight
        return Targets(actions, old, *(column[:, None] for column in columns))
