"""DQN (Mnih et al. 2015), double (van Hasselt et al. 2016) and dueling (Wang et al. 2016).

backends/c/ has the same exploration and loss, in collecting.h and replay.c. A change goes there.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import ActingNet, Decision
from packtune.engines.fused.algorithms.off_policy import OffPolicy
from packtune.engines.fused.backends.updates import Minibatch
from packtune.engines.fused.device.transfers import to_device
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.nets.distributions import legal
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import Stream
from packtune.envs.spaces.masks import MASK
from packtune.hyperparameters.algorithms.dqn import DQNParams
from packtune.hyperparameters.env_facts import EnvFacts


def huber(error: Tensor) -> Tensor:
    """e^2 / 2 within [-1, 1], and |e| - 1/2 outside."""
    within = error.detach().clamp(-1, 1)
    return within * (error - 0.5 * within)


def _ranks(drawn: Tensor, epsilons: Tensor) -> Tensor:
    return torch.where(drawn[:, :, :1] < epsilons.view(-1, 1, 1, 1), drawn[:, :, 1:], -1.0)


class DQN(OffPolicy[DQNParams]):
    """Epsilon-greedy Q-learning. If dueling, the net's outputs are the advantages, and not Q."""

    statistics = ("critic_loss", "mean_q")
    losses = frozenset({"dqn"})
    targets = ("",)
    round_setting_names = ("tau", "initial_epsilon", "final_epsilon", "epsilon_steps")

    def head_layout(self, env: EnvFacts) -> HeadLayout:
        return HeadLayout(env.action_size, shared=True)

    def initial_state(self, params: DQNParams, generator: np.random.Generator) -> Arrays:
        return self.net_state(self.optimiser("", "lr"), self.net.initial(generator))

    def _epsilons(self, members: Sequence[Member]) -> np.ndarray:
        scheduled = [self.params_of(member).epsilon(member.stored) for member in members]
        return np.where(self.is_learning(members), scheduled, 1.0)

    def columns(self, members: Sequence[Member]) -> Mapping[str, Sequence[float]]:
        return {**super().columns(members), "epsilon": self._epsilons(members).tolist()}

    def draw_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """With chance epsilon a random rank for each action, else -1: [runs, steps, actions, N]."""
        epsilons = to_device(self._epsilons(members).astype(np.float32), self.setup.device)
        return _ranks(self.draw_exploration(self.setup.draws, members, steps), epsilons)

    def draw_exploration(self, draws: Draws, members: Sequence[Member], steps: int) -> Tensor:
        shape = steps, 1 + self.setup.env.action_size, self.params.num_envs_per_env_runner
        return draws.uniform(members, Stream.ACTIONS, *shape)

    def exploration(self, drawn: Tensor, stored: Tensor, settings: Tensors) -> Tensor:
        """It follows `DQNParams.epsilon`, operation by operation."""
        first, last = settings["initial_epsilon"], settings["final_epsilon"]
        scheduled = first + (last - first) * (stored / settings["epsilon_steps"]).clamp_(max=1)
        return _ranks(drawn, torch.where(stored >= self.learning_starts, scheduled, 1.0).float())

    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        outputs = net(step.observation)
        ranks = outputs if noise is None else torch.where(noise < 0, outputs, noise)
        if self.params.action_mask:
            allowed = legal(step.signals[MASK].mT, 1)
            # A run that has diverged still takes a legal action.
            ranks = torch.where(allowed, ranks.nan_to_num(), -math.inf)
        actions = ranks.max(dim=1, keepdim=True).indices
        return Decision(outputs, actions, actions[:, 0])

    def q_values(self, weights: Tensor, seen: Tensor) -> Tensor:
        """Each action's Q, as [runs, actions, samples]. If dueling, Q = V + A - mean(A)."""
        heads = self.net.forward(weights.to(self.dtype), seen)
        outputs = heads.outputs.float()
        if not self.params.dueling:
            return outputs
        return outputs + (heads.values.float() - outputs.sum(dim=1) / outputs.shape[1])[:, None]

    def step(self, state: Tensors, moves_actor: bool, batch: Minibatch, numbers: Numbers) -> Tensor:
        """The error is Q(s, a) - (r + discount Q_target(s', a')), with the best legal a'."""
        params, (action, reward, discount) = self.params, batch.table[:, :3].unbind(1)
        with torch.no_grad():
            ranks = later = self.q_values(state["target"], batch.next_seen)
            if params.double_q:
                ranks = self.q_values(state["weights"], batch.next_seen)
            if params.action_mask:
                ranks = torch.where(batch.table[:, 3:] > 0, ranks, -math.inf)
            best = ranks.max(dim=1, keepdim=True).indices
            target = reward + discount * later.gather(1, best)[:, 0]
        # By a mask, since the gradient of `gather` is summed in any order on a GPU.
        is_taken = action[:, None] == torch.arange(later.shape[1], device=action.device)[:, None]

        def loss(weights: Tensor) -> list[Tensor]:
            each_q = self.q_values(weights, batch.seen)
            q = torch.where(is_taken, each_q, 0.0).sum(dim=1)
            error = q - target
            errors = huber(error) if params.td_error_loss_fn == "huber" else error * error
            fields = {
                **self.stored_fields(batch),
                "actions": action.long,
                "logits": lambda: each_q.mT,
                "q_values": lambda: each_q.mT,
                "next_q_values": lambda: later.mT,
                "values": lambda: q,
                "returns": lambda: target,
            }
            return self.own_loss.means([errors, q], fields, numbers)

        means = self.descend(state, self.optimiser("", "lr"), loss, numbers)
        self.follow(state, numbers)
        return torch.stack(means, dim=1)
