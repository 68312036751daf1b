"""The contract of a stack's envs, and the tensors that their steps give."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.env_facts import EnvFacts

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
    """The part of an iteration's steps from which episodes are counted. See `Rollout`."""

    rewards: Tensor
    done: Tensor
    real: Tensor
    scores: Tensor
    metrics: Tensors  # `METRICS` of each step's `info`, where the sweep has any
    steps: Tensor | None = None  # [runs]: the steps trained on, if they were not these

    @staticmethod
    def joined(rounds: Sequence["Outcomes"]) -> "Outcomes":
        """The outcomes of several rounds, one after another in time."""
        if not rounds[1:]:
            return rounds[0]
        return Outcomes(*tree_map(lambda *x: torch.cat(x, dim=1), *(each[:-1] for each in rounds)))


class Steps(NamedTuple):
    """The envs' answers to the actions of one rollout, as [runs, steps, envs, ...].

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
        """Mark the reset steps of a rollout, and move `done` and `info` in `state` to its end."""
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

    def outcomes(self, env: EnvFacts) -> Outcomes:
        real = ~self.is_reset
        rewards = torch.where(real, self.rewards, 0.0)
        scores = torch.where(real, self.scores, 0.0) if env.wraps_rewards else rewards
        metrics = {METRICS: self.info[METRICS]} if METRICS in self.info else {}
        return Outcomes(rewards, self.done & real, real, scores, metrics)


class StackEnvs(Protocol):
    """The envs of all runs of a stack. A rollout calls `begin`, then `step` often, then `finish`.

    Between rollouts, every tensor that they need lies in the stack's state.
    """

    facts: EnvFacts

    def open(self, member: Member) -> Arrays:
        """Start a run's envs. Returns its entries of the state, with `observation` and `done`."""

    def reopen(self, member: Member, saved: bytes) -> None:
        """Restore what `save` gave. Raises EnvFailure where it does not load."""

    def save(self, member: Member) -> bytes | None:
        """Serialise a run's envs for its checkpoint. None where they cannot be saved."""

    def is_movable(self, member: Member) -> bool:
        """Whether a run's envs can be saved and reopened quickly, to move it to another trial."""

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """The envs' random numbers for `begin`, with a row for each step."""

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None: ...

    def step(self, step: int, actions: Tensor) -> Tensor:
        """Step all envs. The observations [runs, envs, features] last until the next call."""

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        """The latest step's `done` or keys of `info`, for `PolicyInput.signals`."""

    def finish(self, state: Tensors) -> Steps: ...
