"""A researcher's own nets and losses, for own_code.py."""

from torch import nn

import packtune


class NormedMlp(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.layers = nn.Sequential()
        for before in (shape[0], 64):
            self.layers.extend([nn.Linear(before, 64), nn.LayerNorm(64), nn.Tanh()])

    def forward(self, observations):
        return self.layers(observations)


class SmallLogits(packtune.PPO):
    logit_l2: float = packtune.number(1e-3, "Penalises large logits.")

    def extra_loss(self, batch):
        return self.logit_l2 * batch.logits.square().mean()


class OwnSurrogate(packtune.PPO):
    """Replaces the whole loss, with a quadratic penalty in the place of PPO's clipping."""

    def loss(self, batch):
        ratio = (batch.log_probs - batch.old_log_probs).exp()
        penalty = batch.advantages.abs() * (ratio - 1).square() / (2 * self.clip_param)
        errors = (batch.values - batch.returns).square()
        return (penalty - batch.advantages * ratio + self.vf_loss_coeff * errors).mean()
