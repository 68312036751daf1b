"""Takes an iteration's rounds: in each the envs play, and then the algorithm learns."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Update
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.sampling.host_envs import HostEnvs
from packtune.engines.fused.sampling.rollout import Sampling
from packtune.engines.fused.sampling.steps import Outcomes, StackEnvs
from packtune.engines.fused.state import Tensors


class Taken(NamedTuple):
    update: Update
    outcomes: Outcomes
    env_seconds: float


class Rounds:
    """Hands the algorithm a rollout for each round."""

    def __init__(self, algorithm: FusedAlgorithm[Any], sampler: Sampling) -> None:
        self._algorithm, self._sampler = algorithm, sampler

    @property
    def computed_in(self) -> torch.dtype | None:
        """What the policy put out as it played."""
        return self._sampler.computed_in

    def take(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> Taken:
        outcomes, env_seconds = [], 0.0
        for number in range(self._algorithm.params.rounds):
            for member in members:
                member.round = number
            rollout = self._sampler.collect(members, state)
            clock.ended("sample")
            update = self._algorithm.update(members, state, rollout, numbers, clock)
            outcomes.append(rollout.outcomes)
            env_seconds += self._sampler.env_seconds or 0
        assert update
        return Taken(update, Outcomes.in_turn(outcomes), env_seconds)


class RoundsInPlace:
    """Lends the algorithm the envs for a whole iteration.

    A round may be a single step, and building its rollout would then cost more than its update.
    """

    def __init__(self, algorithm: FusedAlgorithm[Any], envs: HostEnvs) -> None:
        self._algorithm, self._envs = algorithm, envs
        self.computed_in: torch.dtype | None = None

    def take(
        self, members: Sequence[Member], state: Tensors, numbers: Numbers, clock: PhaseClock
    ) -> Taken:
        envs, algorithm = self._envs, self._algorithm
        seen = envs.begin_in_place(members, state, algorithm.params.rollout_length).observation
        update = algorithm.rounds_in_place(members, state, envs, numbers, clock)
        state["observation"].copy_(seen)
        self.computed_in = state["weights"].dtype
        return Taken(update, envs.finish(state).outcomes(envs.facts.wraps_rewards), envs.seconds)


def rounds_for(
    algorithm: FusedAlgorithm[Any], sampler: Sampling, envs: StackEnvs
) -> Rounds | RoundsInPlace:
    """The choice never depends on the stack's size, since it decides a run's bits."""
    if isinstance(envs, HostEnvs) and algorithm.takes_rounds_in_place:
        return RoundsInPlace(algorithm, envs)
    return Rounds(algorithm, sampler)
