"""The contract of a sampler, which plays a stack's training policy in its envs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Rollout, Update
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import InfoDefaults, Outcomes, PolicyInput, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import initial_moments, normalised_observations
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.envs.stepping.metrics import wanted_info
from packtune.envs.stepping.run_envs import FINAL

_LIVES = "lives"


class PolicyEnvs:
    """Steps `count` envs for each run, and shows them to the policy as a `PolicyInput`.

    Training and evaluation both build on it. `more_info` names keys of `info` to read beside those
    that the algorithm and the sweep's metrics need.
    """

    def __init__(
        self, algorithm: FusedAlgorithm[Any], source: EnvSource, count: int, more_info: InfoDefaults
    ) -> None:
        info = {**algorithm.info_defaults, **more_info, **wanted_info(source.metrics)}
        self.algorithm, self.envs = algorithm, source.envs(count, info, algorithm.setup.draws)
        self._info_names, self._memory_names = list(info), list(algorithm.initial_memory(1))
        self._signal_names = [*algorithm.info_defaults, *(["done"] if self._memory_names else [])]

    def start_envs(self, member: Member) -> Arrays:
        arrays = self.envs.open(member)
        return arrays | self.algorithm.initial_memory(len(arrays["done"]))

    def memory(self, state: Tensors) -> Tensors:
        return {name: state[name] for name in self._memory_names}

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> PolicyInput:
        self.envs.begin(members, state, noise)
        return PolicyInput(state["observation"], {name: state[name] for name in self._signal_names})

    def step(self, step: int, actions: Tensor) -> PolicyInput:
        observation, names = self.envs.step(step, actions), self._signal_names
        return PolicyInput(observation, self.envs.signals(step, names) if names else {})


class StackSampler(ABC):
    """What a stack needs of that which plays its envs. It is built from the two that it `suits`."""

    keeps_envs_in_state: ClassVar[bool] = False
    """Whether a copy of the stack's state is enough to restore the envs."""
    computed_in: torch.dtype | None = None
    """The dtype of the policy's outputs in the last rollout."""
    compiler: str | None
    counted_envs: int
    """For each run, the number of envs whose episodes `iterate` reports."""

    @classmethod
    @abstractmethod
    def suits(cls, algorithm: Any, source: EnvSource) -> bool:
        """Whether to use it. This decides a run's bits, so it must ignore the stack's size."""

    @abstractmethod
    def initial_state(self) -> Arrays:
        """A new run's entries of the state that outlive its envs."""

    @abstractmethod
    def start_envs(self, member: Member) -> Arrays:
        """Open and reset a run's envs. Returns its entries of the state for the new episodes."""

    @abstractmethod
    def reopen(self, member: Member, saved: bytes) -> None:
        """As in `StackEnvs`, like the next two."""

    @abstractmethod
    def save(self, member: Member) -> bytes | None: ...

    @abstractmethod
    def is_movable(self, member: Member) -> bool: ...

    @abstractmethod
    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        """Train for one iteration."""


class Sampler(PolicyEnvs, StackSampler):
    """Collects the rollouts of a single agent, and hands each to the algorithm's update.

    A way to sample is a subclass with `suits` and `play`, and a line in `registry.py`. `play` also
    normalises observations, and updates their running moments.
    """

    env_seconds: float | None = None
    """The time that the last rollout spent in the envs, where they step on the host."""

    def __init__(self, algorithm: FusedAlgorithm[Any], source: EnvSource, count: int = 0) -> None:
        """`count` is the number of envs for each run, where that is not all of them."""
        self._params = params = algorithm.params
        lives = {_LIVES: np.array(0, np.int64)} if params.terminal_on_life_loss else {}
        super().__init__(algorithm, source, count or params.num_envs_per_env_runner, lives)
        self.compiler, self.counted_envs = (
            algorithm.backend.compiler,
            params.num_envs_per_env_runner,
        )
        self.env_entries = ["observation", "done", *self._info_names, *self._memory_names]
        """The entries of the state that have a column for each env."""

    def initial_state(self) -> Arrays:
        size = self.envs.facts.observation_size
        return {MOMENTS: initial_moments(size)} if self._params.normalize_observations else {}

    def reopen(self, member: Member, saved: bytes) -> None:
        self.envs.reopen(member, saved)

    def save(self, member: Member) -> bytes | None:
        return self.envs.save(member)

    def is_movable(self, member: Member) -> bool:
        return self.envs.is_movable(member)

    def iterate(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> tuple[Update, Outcomes]:
        """Each of an iteration's rounds is a rollout and then an update."""
        outcomes = []
        for number in range(self._params.rounds):
            for member in members:
                member.round = number
            rollout = self.collect(members, state)
            clock.ended("sample")
            update = self.algorithm.update(members, state, rollout, numbers, clock)
            outcomes.append(rollout.outcomes)
            if self.env_seconds is not None:
                clock.add("env", self.env_seconds)
        assert update
        return update, Outcomes.joined(outcomes)

    @torch.no_grad()
    def collect(self, members: Sequence[Member], state: Tensors) -> Rollout:
        noise = self.algorithm.draw_noise(members, self._params.round_length)
        return self.play(members, state, noise)

    @abstractmethod
    def play(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Rollout:
        """Take a step for each of the policy's `noise` [runs, steps, ...]. Updates `state`."""

    def _finish(
        self, state: Tensors, last: Tensor, observations: Tensor, outputs: Tensor, actions: Tensor
    ) -> Rollout:
        """End a rollout whose `observations` lack only the `last` one."""

        def normalised(seen: Tensor) -> Tensor:
            if MOMENTS not in state:
                return seen
            return normalised_observations(state[MOMENTS], seen.flatten(1, -2)).view(seen.shape)

        observations[:, -1] = normalised(state["observation"].copy_(last))
        first = {name: state[name][:, None].clone() for name in self._info_names}
        steps = self.envs.finish(state)
        if FINAL in steps.info:
            steps = steps._replace(info=steps.info | {FINAL: normalised(steps.info[FINAL])})
        return self._rollout(first, steps, observations, outputs, actions)

    def _rollout(
        self, first: Tensors, steps: Steps, observations: Tensor, outputs: Tensor, actions: Tensor
    ) -> Rollout:
        """Join the envs' `steps` and the policy's. `first` is the `info` before them."""
        info = {name: torch.cat([each, steps.info[name]], dim=1) for name, each in first.items()}
        if FINAL in steps.info:
            info[FINAL] = torch.cat([observations[:, :1], steps.info[FINAL]], dim=1)
        terminated = steps.terminated
        if self._params.terminal_on_life_loss:
            terminated = terminated | (info[_LIVES][:, 1:] < info[_LIVES][:, :-1])
        rewards, done, real, scores, *_ = steps.outcomes(self.envs.facts)
        return Rollout(
            observations, outputs, actions, rewards, terminated, done, real, info, scores
        )
