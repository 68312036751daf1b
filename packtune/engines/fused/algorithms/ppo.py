"""Proximal policy optimisation (Schulman et al. 2017), with RLlib's loss.

backends/c/ppo.c and backends/triton/ppo.py compute the same loss by hand. A change goes there too.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtune.engines.fused.algorithms.advantages import advantages, standardised
from packtune.engines.fused.algorithms.base import ActingNet, Rollout
from packtune.engines.fused.algorithms.own_losses.calling import OwnLoss, OwnLosses
from packtune.engines.fused.algorithms.own_losses.ppo_batch import PpoBatch, real_rows
from packtune.engines.fused.algorithms.policy_gradient import (
    PolicyGradient,
    Targets,
    capped_squared_error,
    weighted_means,
    worse_of_clipped,
)
from packtune.engines.fused.backends.base import StackSetup, Workload
from packtune.engines.fused.backends.descent import picked
from packtune.engines.fused.nets.base import HeadLayout, Heads
from packtune.engines.fused.nets.module import ModuleNet
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.algorithms.ppo import ProximalParams

Q = TypeVar("Q", bound=ProximalParams)
_LOSS_STATISTICS = ("total_loss", "policy_loss", "vf_loss", "entropy", "kl")


def adapted_kl_coeff(kl_coeff: Tensor, kl: Tensor, target: Tensor) -> Tensor:
    """RLlib's rule: x 1.5 above twice the target, x 0.5 below half of it."""
    return kl_coeff * torch.where(kl > 2 * target, 1.5, torch.where(kl < 0.5 * target, 0.5, 1.0))


class PPO(PolicyGradient[Q]):
    statistics: Sequence[str] = (*_LOSS_STATISTICS, "kl_coeff")
    losses: ClassVar = frozenset({"ppo"})
    kept_by_kernels = (*PolicyGradient.kept_by_kernels, "targets")

    def __init__(self, stack: Sequence[Q], setup: StackSetup) -> None:
        self._own = OwnLosses(stack[0], "loss", setup)
        super().__init__(stack, setup)
        if self._own.extra:
            self.statistics = (*self.statistics[:-1], "extra_loss", self.statistics[-1])

    def workload(self, heads: HeadLayout) -> Workload:
        """A kernel still computes PPO's loss if the user only adds a term to it."""
        workload, own = super().workload(heads), self._own
        return replace(
            workload,
            losses=frozenset() if own.whole else workload.losses,
            extra_loss=self._extra_loss if own.extra else None,
            is_users=bool(own),
        )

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
        """The usual loss or the user's. The other statistics are those of the usual one."""
        usual, statistics = self._usual_loss(heads, table, numbers)
        if not self._own.whole:
            return usual, statistics
        loss = self._called(self._own.whole, heads, table, numbers, lambda: usual)
        return loss, torch.cat([loss.detach()[:, None], statistics[:, 1:]], dim=1)

    def _extra_loss(self, heads: Heads, table: Tensor, numbers: Numbers) -> tuple[Tensor, Tensor]:
        def usual() -> Tensor:
            return self._usual_loss(heads, table, numbers)[0]

        assert self._own.extra
        loss = self._called(self._own.extra, heads, table, numbers, usual)
        return loss, loss.detach()[:, None]

    def _called(
        self,
        own: OwnLoss,
        heads: Heads,
        table: Tensor,
        numbers: Numbers,
        usual: Callable[[], Tensor],
    ) -> Tensor:
        rows, has_samples = real_rows(table[:, -1])
        return has_samples * own.of_stack(
            lambda: PpoBatch(self, heads, table, rows).fields(usual), numbers, heads.values
        )

    def try_own_losses(self, numbers: Numbers, generator: np.random.Generator) -> None:
        distribution, samples = self.distribution, self.params.piece_rows

        def drawn(count: int) -> Tensor:
            return torch.from_numpy(generator.random((1, count, samples), np.float32))

        old = distribution.canonical(drawn(distribution.outputs))
        noise = distribution.shape_noise(drawn(distribution.noise_size))
        actions = distribution.encode(distribution.sample(old, noise))
        log_prob = distribution.log_prob(old, actions)[:, None]
        targets = Targets(actions, old, drawn(1), log_prob, drawn(1), drawn(1), drawn(1).fill_(1))
        outputs, values = (drawn(each).requires_grad_() for each in (distribution.outputs, 1))
        heads = Heads(outputs, values[:, 0], None, drawn(self.setup.env.observation_size).mT)
        for loss in (self.loss, self._extra_loss) if self._own.extra else (self.loss,):
            loss(heads, torch.cat(targets, dim=1), numbers)

    def _usual_loss(self, heads: Heads, table: Tensor, numbers: Numbers) -> tuple[Tensor, Tensor]:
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
            own = picked(table, epoch.flatten(1))
            targets = Targets.of(own.mT, self.distribution.outputs)
            advantage, weight = (
                each.reshape(-1, epoch.shape[2]).contiguous()
                for each in (targets.advantage, targets.weight)
            )
            scaled = standardised(advantage, weight, self.backend.reductions, unbiased=True)
            targets.advantage.copy_(scaled.view(targets.advantage.shape))
            statistics = self.descent.steps_on_picked(state, observations, own, epoch, numbers)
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
        # The steps of one of several agents may run out before the rollout does.
        is_last = ended | functional.pad(~rollout.real[:, 1:], (0, 0, 0, 1))
        advantage = advantages(
            rewards, values, terminated, is_last, numbers.gamma, numbers.lambda_, reductions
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
