"""Plays a stack's policies without exploring, for evaluations."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Learner
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import normalised_observations
from packtune.engines.fused.sampling.base import PolicyEnvs
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.engines.precision import DTYPES

Film = Callable[[Tensor], None]
"""Takes each observation of each run's first env, for a video."""


class GreedyPlay(Protocol):
    """Is built from a learner that it `suits`, an `EnvSource` and the number of envs for a run."""

    @staticmethod
    def suits(algorithm: Learner[Any]) -> bool: ...

    def start_envs(self, member: Member) -> Arrays:
        """Open and reset a run's envs. Returns its part of the `state` that `play` takes."""

    def play(
        self,
        members: Sequence[Member],
        state: Tensors,
        policies: Tensors,
        steps: int,
        film: Film | None = None,
    ) -> Steps:
        """Take these steps in all envs. `policies` has the entries of `policy_names`."""


class GreedyAgent(PolicyEnvs):
    """The `GreedyPlay` of a single agent."""

    @staticmethod
    def suits(algorithm: Learner[Any]) -> bool:
        return isinstance(algorithm, FusedAlgorithm)

    def __init__(self, algorithm: FusedAlgorithm[Any], source: EnvSource, count: int) -> None:
        super().__init__(algorithm, source, count, {})
        self._dtype = DTYPES[algorithm.params.inference_precision]

    def play(
        self,
        members: Sequence[Member],
        state: Tensors,
        policies: Tensors,
        steps: int,
        film: Film | None = None,
    ) -> Steps:
        net = self.algorithm.acting_net(policies["weights"].to(self._dtype))
        memory, current = (
            self.memory(state),
            self.begin(members, state, self.envs.noise(members, steps)),
        )
        for step in range(steps):
            if film:
                film(current.observation[:, 0].clone())
            if MOMENTS in policies:
                normalised = normalised_observations(policies[MOMENTS], current.observation)
                current = current._replace(observation=normalised)
            current = self.step(step, self.algorithm.act(net, current, memory, None).env_actions)
        state["observation"] = current.observation
        return self.envs.finish(state)
