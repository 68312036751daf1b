"""The base of SAC and TD3: actions that tanh keeps in their box, and two critics."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, TypeVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import ActingNet, Decision
from packtune.engines.fused.algorithms.off_policy import OffPolicy
from packtune.engines.fused.algorithms.own_losses.calling import Fields, OwnLosses
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.backends.updates import Minibatch
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.distributions import DiagonalGaussian
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import Stream
from packtune.envs.spaces.actions import axes_of
from packtune.hyperparameters.groups.off_policy import TwinCriticParams

T = TypeVar("T", bound=TwinCriticParams)
CRITIC = "critic_"


def squashed(x: Tensor) -> tuple[Tensor, Tensor]:
    """tanh x, and its slope 1 - tanh^2 x in a form that stays exact where tanh is flat.

    The gradient of torch's own tanh rounds differently at the end of a tensor.
    """
    growth = (2 * x.clamp(-20, 20)).exp()
    gap = 2 / (growth + 1)
    return 1 - gap, gap * growth * gap


def _uniform_of(normal: Tensor) -> Tensor:
    """Turn standard normal numbers into uniform ones within [-1, 1]."""
    return (normal / math.sqrt(2)).erf()


class TwinCritics(OffPolicy[T]):
    """An actor and two Q nets. Actions are within [-1, 1], and are scaled only for the env."""

    critic_weight: ClassVar[float]
    """The factor on the sum of the critics' mean squared errors."""

    def __init__(self, stack: Sequence[T], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        self.axes, self.critics = setup.env.axes, self.backend.critics
        self.own_critic_loss = own = OwnLosses(self.params, "critic_loss", setup)
        self.statistics = (*self.statistics[:2], *own.statistics, *self.statistics[2:])
        self.actor_optimiser = self.optimiser("", "actor_lr")
        self.critic_optimiser = self.optimiser(CRITIC, "critic_lr")
        self._for_env = DiagonalGaussian(axes_of(setup.action_space), setup.device).for_env

    def initial_state(self, params: T, generator: np.random.Generator) -> Arrays:
        actor = self.net_state(self.actor_optimiser, self.net.initial(generator))
        return actor | self.net_state(self.critic_optimiser, self.critics.initial(generator))

    def scaled_noise(self, members: Sequence[Member], normal: Tensor) -> Tensor:
        """Scale standard normal noise for `explore`, by each run's own amount."""
        return normal

    @abstractmethod
    def explore(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """Turn the actor's outputs and noise into training actions, [runs, axes, N]."""

    def draw_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """Noise for `explore`, then random actions for the warm-up: [runs, steps, 2 axes, N].

        A run that learns has NaN for the second half. Once all do, that half is left out, unless a
        CUDA graph depends on the shape.
        """
        normal = self._normal(self.setup.draws, members, steps)
        noise, learning = self.scaled_noise(members, normal), self.is_learning(members)
        if learning.all() and not self.graphs.enabled:
            return noise
        randoms = _uniform_of(normal) * self.by_run(np.where(learning, np.nan, 1))
        return torch.cat([noise, randoms], dim=2)

    def _normal(self, draws: Draws, members: Sequence[Member], steps: int) -> Tensor:
        shape = steps, self.axes, self.params.num_envs_per_env_runner
        return draws.normal(members, Stream.ACTIONS, *shape)

    def draw_exploration(self, draws: Draws, members: Sequence[Member], steps: int) -> Tensor:
        normal = self._normal(draws, members, steps)
        return torch.cat([self.scaled_noise(members, normal), _uniform_of(normal)], dim=2)

    def exploration(self, drawn: Tensor, stored: Tensor, settings: Tensors) -> Tensor:
        noise, randoms = drawn.chunk(2, dim=2)
        is_learning = (stored >= self.learning_starts)[..., None, None]
        return torch.cat([noise, torch.where(is_learning, math.nan, randoms)], dim=2)

    def by_run(self, factors: Sequence[float] | np.ndarray) -> Tensor:
        return to_device(np.array(factors, np.float32)[:, None, None, None], self.setup.device)

    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        outputs = net(step.observation)
        if noise is None:
            actions = outputs[:, : self.axes].float().tanh()
        elif noise.shape[1] == self.axes:
            actions = self.explore(outputs.float(), noise)
        else:
            normal, random = noise.chunk(2, dim=1)
            actions = torch.where(random.isnan(), self.explore(outputs.float(), normal), random)
        return Decision(outputs, actions, self._for_env(actions))

    def actor_outputs(self, weights: Tensor, seen: Tensor) -> Tensor:
        return self.net.forward(weights.to(self.dtype), seen).outputs.float()

    def q_values(self, weights: Tensor, seen: Tensor, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Each critic's Q [runs, samples], of `actions` [runs, axes, samples] within [-1, 1]."""
        heads = self.critics.forward(weights.to(self.dtype), torch.cat([seen, actions.mT], dim=2))
        return heads.outputs[:, 0].float(), heads.values.float()

    def actor_fields(
        self, batch: Minibatch, outputs: Tensor, actions: Tensor, values: Sequence[Tensor]
    ) -> Fields:
        """The fields of the `batch` that a user's loss for the actor gets."""
        return {
            **self.stored_fields(batch),
            "old_actions": lambda: batch.table[:, :-2].mT,
            "logits": lambda: outputs.mT,
            "means": lambda: outputs[:, : self.axes].mT,
            "actions": lambda: actions.mT,
            "q_values": lambda: torch.stack(list(values), dim=2),
        }

    def train_critics(
        self,
        state: Tensors,
        batch: Minibatch,
        next_actions: Tensor,
        bonus: Tensor | float,
        numbers: Numbers,
    ) -> list[Tensor]:
        """Fit both to r + discount (min Q_target(s', a') + bonus). Returns the loss and mean Q."""
        actions, (reward, discount) = batch.table[:, :-2], batch.table[:, -2:].unbind(1)
        later = self.q_values(state[f"{CRITIC}target"], batch.next_seen, next_actions)
        target = reward + discount * (torch.minimum(*later) + bonus)

        def loss(weights: Tensor) -> list[Tensor]:
            first, second = self.q_values(weights, batch.seen, actions)
            errors = (first - target).square() + (second - target).square()
            fields = {
                **self.stored_fields(batch),
                "actions": lambda: actions.mT,
                "q_values": lambda: torch.stack([first, second], dim=2),
                "values": lambda: torch.minimum(first, second),
                "returns": lambda: target,
            }
            return self.own_critic_loss.means([self.critic_weight * errors, first], fields, numbers)

        return self.descend(state, self.critic_optimiser, loss, numbers)
