"""REINFORCE (Williams 1992), added from outside the package (see docs/internals/extending.md)."""

import torch

from packtune.engines.fused.algorithms.advantages import advantages
from packtune.engines.fused.algorithms.policy_gradient import PolicyGradient, weighted_means
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.hyperparameters.parameter import number
from packtune.hyperparameters.values import Number


class ReinforceParams(PolicyGradientParams):
    algorithm = "REINFORCE"
    lr = 1e-2

    baseline: Number = number(0.0, "A constant that is subtracted from every return.")


class Reinforce(PolicyGradient):
    statistics = ("policy_loss",)

    def learn(self, state, rollout, order, numbers):
        # With values of 0 and a lambda of 1, an advantage is the discounted return.
        zeros, one = torch.zeros(rollout.observations.shape[:3]), torch.ones_like(numbers.gamma)
        returns = advantages(
            rollout.rewards, zeros, rollout.terminated, rollout.done, numbers.gamma, one
        )
        actions = self.distribution.encode(rollout.actions.flatten(2)).mT
        rest = torch.stack([returns.flatten(1), rollout.real.flatten(1).float()], dim=2)
        # The outputs that the policy acted on show which actions an env's mask allowed.
        table = torch.cat([rollout.outputs.flatten(2).mT, actions, rest], dim=2)
        observations = rollout.observations.flatten(1, 2)
        return (self.descent.steps(state, observations, table, order, numbers),)

    def loss(self, heads, table, numbers):
        old, actions = table[:, :-2].tensor_split([self.distribution.outputs], dim=1)
        returns, weight = table[:, -2], table[:, -1]
        log_prob = self.distribution.log_prob(self.canonical(heads.outputs, old), actions)
        return weighted_means([-log_prob * (returns - numbers.baseline)], weight)
