"""What a stack's envs give at each step, and the contract of those envs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL, StepArrays
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.schema.metrics import Metric

InfoDefaults = Mapping[str, np.ndarray]
"""Keys of `info`, each with the value of one env that stands in where the env gives none."""


class PolicyInput(NamedTuple):
    """What a policy sees of the latest step, as [runs, envs, ...].

    `signals` holds the keys of `info` that its algorithm asked for, such as an action mask. For a
    policy with memory it also holds `done`: this observation is its episode's last, and the env
    will ignore the action and reset. In an env that `resets_at_once`, it is the next one's first.
    """

    observation: Tensor
    signals: Tensors


class Outcomes(NamedTuple):
    """What the history needs of an iteration's steps. The fields are as in `Rollout`."""

    rewards: Tensor
    done: Tensor
    real: Tensor
    scores: Tensor
    metrics: Tensors  # `METRICS` of each step's `info`, where the sweep has any

    @staticmethod
    def in_turn(rounds: Sequence["Outcomes"]) -> "Outcomes":
        return tree_map(lambda *each: torch.cat(each, dim=1), *rounds) if rounds[1:] else rounds[0]


class Steps(NamedTuple):
    """What came of the actions of a stretch of steps, as [runs, steps, envs, ...].

    An env resets on the step after an episode's last. That step `is_reset`: it ignores its action,
    and its reward means nothing. An env that `resets_at_once` has no such step, and `info` holds
    its final observations instead. `scores` are the rewards before any wrapper has changed them.
    """

    rewards: Tensor
    scores: Tensor
    terminated: Tensor
    truncated: Tensor
    is_reset: Tensor
    info: Tensors

    @staticmethod
    def following(
        state: Tensors,
        rewards: Tensor,
        scores: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        info: Tensors,
    ) -> "Steps":
        """The steps that began at `state`, which is then brought up to their end."""
        done = terminated | truncated
        is_reset = torch.cat([state["done"][:, None], done[:, :-1]], dim=1)
        if FINAL in info:
            is_reset.zero_()
        for name, values in (info | {"done": done}).items():
            if name != FINAL:
                state[name].copy_(values[:, -1])
        return Steps(rewards, scores, terminated, truncated, is_reset, info)

    @property
    def done(self) -> Tensor:
        return self.terminated | self.truncated

    def outcomes(self, wraps_rewards: bool) -> Outcomes:
        real = ~self.is_reset
        rewards = torch.where(real, self.rewards, 0.0)
        scores = torch.where(real, self.scores, 0.0) if wraps_rewards else rewards
        metrics = {METRICS: self.info[METRICS]} if METRICS in self.info else {}
        return Outcomes(rewards, self.done & real, real, scores, metrics)


class LentEnvs(Protocol):
    """Envs on the host within a stretch. `latest` holds their last step, as [runs, envs, ...]."""

    latest: StepArrays

    def advance(self, step: int, actions: np.ndarray) -> None: ...


class StackEnvs(Protocol):
    """The envs of all runs of a stack. A stretch of steps is `begin`, `step` ..., `finish`.

    Between stretches, all that they keep in tensors lies in the state that they are given.
    """

    facts: EnvFacts
    action_space: gym.Space[Any]
    on_device: bool
    metrics: Sequence[Metric]
    seconds: float
    """The time that the last stretch spent in envs on the host."""

    def read_info(self, defaults: InfoDefaults) -> None:
        """Ask for these keys of `info` from now on. Each becomes an entry of the state."""

    def open(self, member: Member) -> Arrays:
        """Start a run's envs. Returns its entries of the state, with `observation` and `done`."""

    def reopen(self, member: Member, saved: bytes) -> None:
        """Restore what `save` gave. Raises EnvFailure where it does not load."""

    def save(self, member: Member) -> bytes | None:
        """What the state leaves out. None where the envs cannot be saved."""

    def is_movable(self, member: Member) -> bool:
        """Whether a run's envs can be saved and reopened, and quickly."""

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """The envs' random numbers for `begin`, with a row for each step."""

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None: ...

    def step(self, step: int, actions: Tensor) -> Tensor:
        """Returns the observations [runs, envs, features], which are valid until the next call."""

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        """`done` or keys of `info`, as the latest step left them."""

    def finish(self, state: Tensors) -> Steps: ...
