"""What training and evaluation share: starting a run's envs, and showing them to the policy."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.steps import InfoDefaults, PolicyInput, StackEnvs
from packtune.engines.fused.state import Arrays, Tensors


class EnvsAndMemory:
    """A stack's envs together with what its policy keeps for each of them.

    `signal_names` are the entries of `PolicyInput.signals`.
    """

    def __init__(
        self, algorithm: FusedAlgorithm[Any], envs: StackEnvs, more_info: InfoDefaults | None = None
    ) -> None:
        self._algorithm, self._envs = algorithm, envs
        envs.read_info({**algorithm.info_defaults, **(more_info or {})})
        self._memory_names = list(algorithm.initial_memory(1))
        self.signal_names = [*algorithm.info_defaults, *(["done"] if self._memory_names else [])]

    def start_envs(self, member: Member) -> Arrays:
        """A run's entries of the state for new episodes."""
        arrays = self._envs.open(member)
        return arrays | self._algorithm.initial_memory(len(arrays["done"]))

    def memory(self, state: Tensors) -> Tensors:
        return {name: state[name] for name in self._memory_names}

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> PolicyInput:
        self._envs.begin(members, state, noise)
        return PolicyInput(state["observation"], {name: state[name] for name in self.signal_names})

    def step(self, step: int, actions: Tensor) -> PolicyInput:
        observation, names = self._envs.step(step, actions), self.signal_names
        return PolicyInput(observation, self._envs.signals(step, names) if names else {})
