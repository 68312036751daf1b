"""Steps a stack's envs between the graphs of a round, and leaves the results where those read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from packtune.engines.fused.device.transfers import to_host
from packtune.engines.fused.envs.host_envs import HostEnvs
from packtune.engines.fused.envs.steps import StackEnvs, Steps
from packtune.engines.fused.envs.torch_envs import DeviceEnvs
from packtune.engines.fused.members import Member
from packtune.engines.fused.rounds.learning import RoundLearning

_OUTCOMES = "reward", "score", "terminated", "truncated"


class Stepping:
    """Steps any envs on the device, such as a simulator's, as rollouts of one step. No graph holds
    their code. An iteration calls `begin`, then `step` and `arrived` in turn, then `finish`."""

    def __init__(self, envs: Any, learning: RoundLearning) -> None:
        self._envs, self._learning, self._held = envs, learning, learning.held

    def begin(self, members: Sequence[Member], rounds: int, length: int) -> None:
        self._members, self._noise = members, self._envs.noise(members, rounds * length)
        self._seconds = 0.0

    def step(self, number: int, actions: Tensor) -> None:
        self._take(self._noise[number : number + 1], actions.clone())  # An env may keep them.
        self._seconds += self._envs.seconds

    def _take(self, noise: Tensor, actions: Tensor) -> None:
        self._envs.begin(self._members, self._learning.state, noise)
        observation = self._envs.step(0, actions)
        self._held.put("arrived", (observation, self._envs.finish(self._learning.state)))

    def arrived(self) -> tuple[Tensor, Steps]:
        """The latest observations, and the step that led to them. A graph may hold this call."""
        return self._held["arrived"]

    def finish(self) -> float | None:
        """Returns the seconds that the host has spent in the envs' code, if it calls that."""
        return self._seconds


class RecordedStepping(Stepping):
    """Steps a `TorchEnv` in a graph of its own, so that a fault there spoils no other."""

    _envs: DeviceEnvs

    def begin(self, members: Sequence[Member], rounds: int, length: int) -> None:
        self._members = members
        self._held.put("env noise", self._envs.noise_from(self._learning.draws, members, length))

    def step(self, number: int, actions: Tensor) -> None:
        def take() -> None:
            self._take(self._held["env noise"].index_select(0, self._held["step"]), actions)

        self._learning.recorded(take, "the env")

    def finish(self) -> float | None:
        return None


class HostStepping(Stepping):
    """Steps envs on the host. A step is one download, and an upload for each kind of result."""

    _envs: HostEnvs

    def begin(self, members: Sequence[Member], rounds: int, length: int) -> None:
        self._envs.begin(members, self._learning.state, self._envs.noise(members, rounds * length))

    def step(self, number: int, actions: Tensor) -> None:
        self._envs.advance(number, to_host(actions)[0].copy())  # An env may keep them.
        latest, held, device = self._envs.latest, self._held, actions.device
        held.upload("observation", latest.observations, device)
        held.upload("outcomes", np.stack([latest.outcomes[name] for name in _OUTCOMES]), device)
        for name, values in latest.info.items():
            held.upload(("info", name), values, device)

    def arrived(self) -> tuple[Tensor, Steps]:
        rewards, scores, terminated, truncated = self._held["outcomes"][:, :, None]
        info = {name: self._held["info", name][:, None] for name in self._envs.latest.info}
        ends = terminated.bool(), truncated.bool()
        steps = Steps.following(self._learning.state, rewards, scores, *ends, info)
        return self._held["observation"], steps

    def finish(self) -> float | None:
        self._envs.end()
        return self._envs.seconds


def stepping_for(envs: StackEnvs, learning: RoundLearning) -> Stepping:
    kinds: dict[type, type[Stepping]] = {DeviceEnvs: RecordedStepping, HostEnvs: HostStepping}
    return kinds.get(type(envs), Stepping)(envs, learning)
