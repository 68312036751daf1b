"""Reads a VMAS env's spaces and steps. All tensors stay on the env's device."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.envs.failures import EnvMistake
from packtune.envs.spaces.actions import leaves, part_at
from packtune.envs.spaces.facts import Spaces
from packtune.envs.spaces.masks import MASK
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.schema.metrics import Metric


class VmasStep(NamedTuple):
    """One step of a batch of envs, before any resets. All agents act, and they end together."""

    observations: Tensor  # [envs, features]: the agents', side by side
    rewards: Tensor  # [envs, agents]
    terminated: Tensor  # [envs]
    truncated: Tensor  # [envs]; never both
    metrics: Tensor  # [envs, metrics]

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated


def spaces_of_agents(env: Any) -> list[Spaces]:
    def listed(spaces: Any) -> list[Any]:
        is_named = hasattr(spaces, "keys")
        return [spaces[each.name if is_named else at] for at, each in enumerate(env.agents)]

    pairs = zip(listed(env.observation_space), listed(env.action_space), strict=True)
    return [(_converted(observations), _converted(actions)) for observations, actions in pairs]


def _converted(space: Any) -> gym.Space[Any]:
    """VMAS has the spaces of the old Gym."""
    if hasattr(space, "keys"):
        return gym.spaces.Dict({key: _converted(part) for key, part in space.items()})
    if hasattr(space, "nvec"):
        return gym.spaces.MultiDiscrete(space.nvec)
    if hasattr(space, "n"):
        return gym.spaces.Discrete(space.n)
    return gym.spaces.Box(space.low, space.high, dtype=np.float32)


def mask_columns(agent: EnvFacts) -> slice | None:
    """Where an agent's flat observation holds its action mask, if it has one."""
    found = (slice(first, first + size) for key, first, size in agent.entries if key == MASK)
    return next(found, None) if agent.choices else None


class StepReader:
    """Calls one VMAS `env` with flat actions, and flattens what it gives."""

    def __init__(self, env: Any, metrics: Sequence[Metric] = ()) -> None:
        self.env, self.spaces, self._metrics = env, spaces_of_agents(env), metrics
        self.action_sizes = [env.get_agent_action_size(agent) for agent in env.agents]
        self._paths = [[path for path, _ in leaves(seen)] for seen, _ in self.spaces]
        self.infos: list[dict[str, Any]] = []
        """Each agent's info in the last step."""

    def joined(self, observations: Sequence[Any]) -> Tensor:
        each = zip(observations, self._paths, strict=True)
        parts = (part_at(seen, path) for seen, paths in each for path in paths)
        return torch.cat([part.reshape(len(part), -1) for part in parts], 1).float()

    def reset(self) -> Tensor:
        return self.joined(self.env.reset())

    def step(self, actions: Tensor) -> VmasStep:
        """`actions` [envs, entries] are floats, and the agents' lie side by side."""
        results = self.env.step(list(actions.split(self.action_sizes, dim=1)))
        observations, earned, terminated, truncated, self.infos = results
        rewards = torch.stack([each.reshape(len(actions)) for each in earned], 1).double()
        terminated, columns = terminated.reshape(len(actions)).bool(), [rewards[:, :0]]
        for metric in self._metrics:
            columns.append(self._metric(metric, rewards)[:, None])
        ends = terminated, truncated & ~terminated
        return VmasStep(self.joined(observations), rewards, *ends, torch.cat(columns, 1))

    def _metric(self, metric: Metric, rewards: Tensor) -> Tensor:
        """The sum of a group's rewards, or the mean over the agents whose info has its name."""
        if metric.agents:
            return torch.stack([rewards[:, place] for place in metric.agents], 1).sum(1)
        given = [info[metric.name] for info in self.infos if metric.name in info]
        if not given:
            return rewards.new_full((len(rewards),), math.nan)
        if any(not torch.is_tensor(each) or each.numel() != len(rewards) for each in given):
            raise EnvMistake(
                f"the env's info has several numbers for each env under '{metric.name}'; a "
                "metric should be one number or a flag"
            )
        return torch.stack([each.reshape(len(rewards)).double() for each in given], 1).mean(1)
