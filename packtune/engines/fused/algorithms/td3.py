"""Twin delayed DDPG (Fujimoto et al. 2018).

backends/c/ has the same exploration and losses, in collecting.h and replay.c. A change goes there.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from packtune.engines.fused.algorithms.twin_critics import CRITIC, TwinCritics, squashed
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.backends.updates import Minibatch
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Tensors
from packtune.hyperparameters.algorithms.td3 import TD3Params
from packtune.hyperparameters.env_facts import EnvFacts


class TD3(TwinCritics[TD3Params]):
    statistics = ("critic_loss", "mean_q", "actor_loss")
    losses = frozenset({"td3"})
    targets = ("", CRITIC)
    critic_weight = 1.0

    def __init__(self, stack: Sequence[TD3Params], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        self.update_noise = self.axes

    def head_layout(self, env: EnvFacts) -> HeadLayout:
        return HeadLayout(env.axes, shared=True)

    def scaled_noise(self, members: Sequence[Member], normal: Tensor) -> Tensor:
        return normal * self.by_run([self.params_of(each).exploration_noise for each in members])

    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (outputs.tanh() + noise).clamp(-1, 1)

    def moves_actor(self, update: int) -> bool:
        return (update + 1) % self.params.policy_delay == 0

    def step(self, state: Tensors, moves_actor: bool, batch: Minibatch, numbers: Numbers) -> Tensor:
        """a' is the target actor's action plus clipped noise. The actor's loss is -Q1(s, a)."""
        limit = numbers.target_noise_clip[..., None]
        noise = (batch.noise * numbers.target_noise[..., None]).clamp(-limit, limit)
        later = squashed(self.actor_outputs(state["target"], batch.next_seen))[0] + noise
        means = self.train_critics(state, batch, later.clamp(-1, 1), 0.0, numbers)

        def loss(weights: Tensor) -> list[Tensor]:
            outputs = self.actor_outputs(weights, batch.seen)
            actions, _ = squashed(outputs)
            values = self.q_values(state[f"{CRITIC}weights"], batch.seen, actions)
            fields = self.actor_fields(batch, outputs, actions, values)
            return self.own_loss.means(
                [-values[0]], {**fields, "values": lambda: values[0]}, numbers
            )

        if moves_actor:
            means += self.descend(state, self.actor_optimiser, loss, numbers)
            self.follow(state, numbers)
        return torch.stack(means, dim=1)
