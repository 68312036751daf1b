"""What SAC and TD3 share: actions that tanh keeps in their box, and two critics."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from packtune.algorithms.off_policy import TwinCriticParams
from packtune.engines.fused.algorithms.base import ActingNet, Decision, StackSetup
from packtune.engines.fused.algorithms.off_policy import OffPolicy
from packtune.engines.fused.backends.updates import Minibatch
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.critics import TWIN_HEADS, twin_values
from packtune.engines.fused.nets.distributions import DiagonalGaussian
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.sampling.steps import PolicyInput
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.fused.transfers import to_device
from packtune.engines.seeding import Stream
from packtune.envs.actions import axes_of

T = TypeVar("T", bound=TwinCriticParams)
CRITIC = "critic_"


def squashed(x: Tensor) -> Tensor:
    """tanh. The gradient of torch's own rounds differently at the end of a tensor."""
    return 1 - 2 / ((2 * x.clamp(-20, 20)).exp() + 1)


class TwinCritics(OffPolicy[T]):
    """Stores actions within [-1, 1], and scales them to the box only for the env."""

    critic_weight: ClassVar[float]
    """The factor on the sum of the critics' mean squared errors."""

    def __init__(self, stack: Sequence[T], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        params, self.axes = self.params, setup.env.axes
        features = setup.env.observation_size + self.axes
        self.critics = StackedMlp(
            features, params.fcnet_hiddens, params.fcnet_activation, TWIN_HEADS
        )
        self.actor_optimiser = self.optimiser("", "actor_lr")
        self.critic_optimiser = self.optimiser(CRITIC, "critic_lr")
        self._for_env = DiagonalGaussian(axes_of(setup.action_space), setup.device).for_env

    def initial_state(self, params: T, generator: np.random.Generator) -> Arrays:
        actor = self.net_state(self.actor_optimiser, self.net.initial(generator))
        return actor | self.net_state(self.critic_optimiser, self.critics.initial(generator))

    def noise_scales(self, members: Sequence[Member]) -> Sequence[float]:
        """Each run's factor on the normal noise that `explore` gets."""
        return [1.0] * len(members)

    @abstractmethod
    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """The actions for training, [runs, axes, N]."""

    def draw_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """[runs, steps, 2 axes, N]: the noise, then random actions or, once a run learns, NaN."""
        shape = steps, self.axes, self.params.num_envs_per_env_runner
        normal = self.setup.draws.normal(members, Stream.ACTIONS, *shape)
        factors = [self.noise_scales(members), np.where(self.is_learning(members), np.nan, 1)]
        scales, randoms = to_device(np.array(factors, np.float32), self.setup.device).view(
            2, -1, 1, 1, 1
        )
        return torch.cat([normal * scales, (normal / math.sqrt(2)).erf() * randoms], dim=2)

    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        outputs = net(step.observation)
        if noise is None:
            actions = outputs[:, : self.axes].float().tanh()
        else:
            normal, random = noise.chunk(2, dim=1)
            actions = torch.where(random.isnan(), self.explore(outputs.float(), normal), random)
        return Decision(outputs, actions, self._for_env(actions))

    def actor_outputs(self, weights: Tensor, seen: Tensor) -> Tensor:
        return self.net.forward(weights.to(self.dtype), seen).outputs.float()

    def q_values(self, weights: Tensor, seen: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        return twin_values(self.critics, weights.to(self.dtype), seen, actions)

    def train_critics(
        self,
        state: Tensors,
        batch: Minibatch,
        next_actions: Tensor,
        bonus: Tensor | float,
        numbers: Numbers,
    ) -> list[Tensor]:
        """Both learn r + discount (min Q_target(s', a') + bonus). Returns loss and mean Q."""
        actions, (reward, discount) = batch.table[:, :-2], batch.table[:, -2:].unbind(1)
        later = self.q_values(state[f"{CRITIC}target"], batch.next_seen, next_actions)
        target = reward + discount * (torch.minimum(*later) + bonus)

        def loss(weights: Tensor) -> tuple[Tensor, Tensor]:
            first, second = self.q_values(weights, batch.seen, actions)
            errors = (first - target).square() + (second - target).square()
            return self.critic_weight * errors, first

        return self.descend(state, self.critic_optimiser, loss, numbers)
