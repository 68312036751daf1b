"""PPO with an LSTM. It learns on sequences, each from the memory that it had while acting."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import ActingNet, Decision, Rollout
from packtune.engines.fused.algorithms.ppo import PPO
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.nets.lstm import StackedLstm
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import Stream
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.env_facts import EnvFacts

_MEMORY = "lstm"


class RecurrentPPO(PPO[PPOParams]):
    """PPO with an LSTM, which reads an observation and the env's memory.

    The memory is the LSTM's state, and a flag that is 0 to clear it at a new episode. `act` appends
    the memory that it used to its outputs, so that `learn` can rebuild the net's inputs.
    """

    losses: ClassVar = frozenset({"recurrent ppo"})
    net: StackedLstm

    def head_layout(self, env: EnvFacts) -> HeadLayout:
        cells, length = self.params.lstm_cell_size, self.params.sequence_length
        return super().head_layout(env)._replace(cells=cells, sequence_length=length)

    def initial_memory(self, envs: int) -> Arrays:
        return {_MEMORY: np.zeros((envs, 1 + self.net.memory_size), np.float32)}

    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        used, goes_on = memory[_MEMORY].clone(), ~step.signals["done"]
        if self.setup.env.resets_at_once:
            used[:, :, 0], goes_on = goes_on, torch.ones_like(goes_on)
        outputs = net(torch.cat([step.observation, used], dim=2))
        policy, after = outputs.split([self.distribution.outputs, self.net.memory_size], dim=1)
        memory[_MEMORY].copy_(torch.cat([goes_on[:, :, None].to(after.dtype), after.mT], dim=2))
        decision = self.decide(policy, step, noise)
        return decision._replace(outputs=torch.cat([decision.outputs, used.mT.to(after.dtype)], 1))

    def shuffled_rows(self, members: Sequence[Member]) -> Tensor:
        """Minibatches of whole sequences. An env's last sequence may overlap the one before."""
        params, device = self.params, self.setup.device
        length, steps = params.sequence_length, params.rollout_length
        envs = params.num_envs_per_env_runner
        starts = torch.arange(0, steps, length, device=device).clamp(max=steps - length)
        firsts = (starts[:, None] * envs + torch.arange(envs, device=device)).flatten()
        updates = params.updates_in(params.num_epochs)
        wanted = updates * params.minibatch_rows // length
        passes = math.ceil(wanted / len(firsts))
        order = self.setup.draws.shuffled(members, Stream.SHUFFLE, passes, len(firsts))
        rows = firsts[order.flatten(1)[:, :wanted], None] + envs * torch.arange(
            length, device=device
        )
        return rows.int().view(len(members), updates, -1)

    def learn(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor]:
        outputs, used = rollout.outputs.tensor_split([self.distribution.outputs], dim=1)
        memories = torch.cat([used.permute(0, 2, 3, 1), state[_MEMORY][:, None]], dim=1)
        info = dict(rollout.info)
        if FINAL in info:
            # An episode's last observation keeps the memory that the next one's first clears.
            kept = torch.ones_like(memories[..., :1])
            info[FINAL] = torch.cat([info[FINAL], kept, memories[..., 1:]], dim=3)
        rows = torch.cat([rollout.observations, memories], dim=3)
        batch = rollout._replace(observations=rows, outputs=outputs, info=info)
        return super().learn(state, batch, order, numbers)
