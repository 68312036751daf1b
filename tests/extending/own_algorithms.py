"""Algorithms as users write them, for test_own_losses.py."""

import random

import numpy as np
import torch
from torch.distributions import Categorical, Normal
from torch.nn import functional

import packtune


class Weighted:
    weight: float = packtune.number(0.3, "The weight of the term.")


class SmallLogits(Weighted, packtune.PPO):
    def extra_loss(self, batch):
        return self.weight * batch.logits.square().mean()


class Tails(Weighted, packtune.PPO):
    """Its functions round differently at the end of a tensor."""

    def extra_loss(self, batch):
        gate = batch.advantages.sigmoid() * functional.softplus(batch.values)
        return self.weight * (gate + batch.log_probs.tanh()).mean()


class Branches(Weighted, packtune.PPO):
    """Runs read different fields, and one has no term."""

    def extra_loss(self, batch):
        if self.weight == 0:
            return 0
        if self.weight > 0.25:
            return self.weight * (batch.entropy + batch.logits[:, 0] + batch.log_probs).mean()
        return self.weight * (batch.kl + batch.log_probs).mean()


class Projects(Weighted, packtune.PPO):
    def extra_loss(self, batch):
        return self.weight * (batch.observations.T @ batch.logits).square().mean() / 100


class Reweighted(Weighted, packtune.PPO):
    def loss(self, batch):
        return 2 * super().loss(batch) + self.weight * batch.entropy.mean()

    def extra_loss(self, batch):
        return self.weight * (batch.values - batch.old_values).abs().mean()


class Validates(Weighted, packtune.PPO):
    """torch's distributions raise on the logits of a run that has diverged."""

    def extra_loss(self, batch):
        return -self.weight * Categorical(logits=batch.logits).entropy().mean()


class Imitates(Weighted, packtune.PPO):
    def extra_loss(self, batch):
        return -self.weight * batch.log_probs.exp().mul(batch.actions == 0).mean()


class RewrittenPPO(packtune.PPO):
    """PPO's loss, from torch's distributions."""

    def loss(self, batch):
        if hasattr(batch, "probs"):
            new = Categorical(logits=batch.logits.masked_fill(~batch.action_mask, -1e9))
            log_probs, entropy = new.log_prob(batch.actions), new.entropy()
            kl = (batch.old_probs * (batch.old_probs.clamp(min=1e-30).log() - new.logits)).sum(1)
            derived = [(batch.probs, new.probs)]
        else:
            new = Normal(batch.means, batch.log_stds.exp())
            old = Normal(batch.old_means, batch.old_log_stds.exp())
            log_probs, entropy = new.log_prob(batch.actions).sum(1), new.entropy().sum(1)
            kl = torch.distributions.kl_divergence(old, new).sum(1)
            derived = [(batch.logits, torch.cat([batch.means, batch.log_stds], 1))]
        derived += [(batch.log_probs, log_probs), (batch.entropy, entropy), (batch.kl, kl)]
        for given, expected in derived:
            assert torch.allclose(given, expected, atol=1e-5)
        ratio = (log_probs - batch.old_log_probs).exp()
        clipped = ratio.clamp(1 - self.clip_param, 1 + self.clip_param)
        gain = torch.minimum(ratio * batch.advantages, clipped * batch.advantages)
        error = (batch.values - batch.returns).square().clamp(max=self.vf_clip_param)
        terms = self.vf_loss_coeff * error - self.entropy_coeff * entropy + self.kl_coeff * kl
        return (terms - gain).mean()


class RewrittenDQN(packtune.DQN):
    double_q = False

    def loss(self, batch):
        returns = batch.rewards + batch.discounts * batch.next_q_values.amax(1)
        taken = batch.q_values.gather(1, batch.actions[:, None])[:, 0]
        return (
            functional.huber_loss(taken, batch.returns)
            + functional.huber_loss(batch.values, returns)
        ) / 2


class RewrittenSAC(packtune.SAC):
    def loss(self, batch):
        return (batch.alpha * batch.log_probs - batch.values).mean()

    def critic_loss(self, batch):
        return (batch.q_values - batch.returns[:, None]).square().mean()


class RewrittenTD3(packtune.TD3):
    def loss(self, batch):
        return -(batch.values + batch.q_values[:, 0]).mean() / 2

    def critic_loss(self, batch):
        return 2 * (batch.q_values - batch.returns[:, None]).square().mean()


class ConservativeDQN(Weighted, packtune.DQN):
    def extra_loss(self, batch):
        return self.weight * (batch.q_values.logsumexp(1) - batch.values).mean()


class InPlaceDQN(Weighted, packtune.DQN):
    """It changes its inputs, and its gradient comes back transposed."""

    dueling = False

    def loss(self, batch):
        weight, errors = self.weight, batch.q_values.T.contiguous()
        weight += 1
        errors -= batch.returns.mul_(weight)
        return errors.square().mean()


class Cloning(Weighted):
    def extra_loss(self, batch):
        return self.weight * (batch.actions - batch.old_actions).square().mean()

    def extra_critic_loss(self, batch):
        return self.weight * batch.q_values.sigmoid().mean()


class CloningSAC(Cloning, packtune.SAC):
    def loss(self, batch):
        return super().loss(batch) + self.weight * (batch.log_stds + batch.means).abs().mean()


class CloningTD3(Cloning, packtune.TD3):
    pass


FAULTS = {
    "raises": lambda self, batch: batch.logits.mean() * (1 / 0),
    "misspelt": lambda self, batch: batch.logit.mean(),
    "nothing": lambda self, batch: None,
    "vector": lambda self, batch: batch.values,
    "detached": lambda self, batch: batch.logits.square().mean().item(),
    "fixed": lambda self, batch: self.gamma * batch.observations.square().mean(),
    "torch": lambda self, batch: (batch.values * torch.randn_like(batch.values)).mean(),
    "numpy": lambda self, batch: batch.values.mean() * np.random.rand(),
    "python": lambda self, batch: batch.values.mean() * random.random(),
    "text": lambda self, batch: batch.values.mean() * (self.weight_init == "uniform"),
}


class Faulty:
    fault: str = packtune.shape("raises", "A key of FAULTS.")

    def extra_loss(self, batch):
        return FAULTS[self.fault](self, batch)


class FaultyPPO(Faulty, packtune.PPO):
    pass


class FaultyDQN(Faulty, packtune.DQN):
    pass


class FaultySAC(Faulty, packtune.SAC):
    pass


class FaultyTD3(Faulty, packtune.TD3):
    pass
