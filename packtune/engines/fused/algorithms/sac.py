"""Soft actor-critic (Haarnoja et al. 2018), with Stable-Baselines3's losses.

backends/c/ has the same exploration and losses, in collecting.h and replay.c. A change goes there.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.twin_critics import CRITIC, TwinCritics, squashed
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.backends.optimiser import AdamGroup, Optimiser
from packtune.engines.fused.backends.updates import Minibatch
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.nets.distributions import HALF_LOG_TAU
from packtune.engines.fused.nets.mlp import VECTOR
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.hyperparameters.algorithms.sac import SACParams
from packtune.hyperparameters.env_facts import EnvFacts

LOG_STD_RANGE = -20.0, 2.0
# Its weights are the log of the temperature, and padding.
_ALPHA = Optimiser([AdamGroup("alpha_", "alpha_lr")], "alpha_", clips=False, decays=False)


def sample(outputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """a = tanh(mean + std noise), and its log density [runs, samples]."""
    mean, log_std = outputs.chunk(2, dim=1)
    log_std = log_std.clamp(*LOG_STD_RANGE)
    actions, slope = squashed(mean + log_std.exp() * noise)
    squeeze = (slope + 1e-6).log()
    return actions, (-0.5 * noise * noise - log_std - HALF_LOG_TAU - squeeze).sum(dim=1)


class SAC(TwinCritics[SACParams]):
    statistics = ("critic_loss", "mean_q", "actor_loss", "entropy", "alpha")
    losses = frozenset({"sac"})
    targets = (CRITIC,)
    critic_weight = 0.5

    def __init__(self, stack: Sequence[SACParams], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        self.update_noise = 2 * self.axes

    def head_layout(self, env: EnvFacts) -> HeadLayout:
        return HeadLayout(2 * env.axes, shared=True)

    def initial_state(self, params: SACParams, generator: np.random.Generator) -> Arrays:
        log_alpha = np.full(VECTOR, math.log(params.initial_alpha), np.float32)
        return super().initial_state(params, generator) | self.net_state(_ALPHA, log_alpha)

    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, dim=1)
        return (mean + log_std.clamp(*LOG_STD_RANGE).exp() * noise).tanh()

    def step(self, state: Tensors, moves_actor: bool, batch: Minibatch, numbers: Numbers) -> Tensor:
        """The actor's loss is alpha log p(a|s) - min Q(s, a), under the critics' new weights.

        The temperature's is log(alpha) (entropy - target_entropy).
        """
        alpha = state["alpha_weights"].exp()[:, :1]
        next_noise, noise = batch.noise.chunk(2, dim=1)
        later, log_prob = sample(self.actor_outputs(state["weights"], batch.next_seen), next_noise)
        means = self.train_critics(state, batch, later, -alpha * log_prob, numbers)

        def loss(weights: Tensor) -> list[Tensor]:
            outputs = self.actor_outputs(weights, batch.seen)
            actions, log_prob = sample(outputs, noise)
            values = self.q_values(state[f"{CRITIC}weights"], batch.seen, actions)
            terms = alpha * log_prob - torch.minimum(*values), -log_prob
            fields = {
                **self.actor_fields(batch, outputs, actions, values),
                "log_stds": lambda: outputs[:, self.axes :].mT.clamp(*LOG_STD_RANGE),
                "log_probs": lambda: log_prob,
                "values": lambda: torch.minimum(*values),
                "alpha": lambda: alpha[:, 0],
            }
            return self.own_loss.means(terms, fields, numbers)

        actor_loss, entropy, *extra = self.descend(state, self.actor_optimiser, loss, numbers)
        if self.params.tune_alpha:
            wanted = torch.where(numbers.target_entropy.isinf(), -self.axes, numbers.target_entropy)
            gradient = (entropy[:, None] - wanted).expand(-1, VECTOR).contiguous()
            _ALPHA.step(state | {"weights": state["alpha_weights"]}, gradient, numbers)
        self.follow(state, numbers)
        return torch.stack([*means, actor_loss, entropy, alpha[:, 0], *extra], dim=1)
