"""The envs of a whole stack: Gymnasium's on the host, or a `TorchEnv` on the device."""

from collections.abc import Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.configs import Config
from packtune.search_spaces.env_facts import EnvFacts
from packtune.sweeps.devices import granted_device
from packtune.sweeps.engines.fused.device_envs import DeviceEnvs
from packtune.sweeps.engines.fused.host_envs import HostEnvs
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.envs.flat import guarded
from packtune.sweeps.envs.source import EnvSource
from packtune.sweeps.stalls import StallWatch


class StackEnvs(Protocol):
    """Between rollouts, what an env keeps in tensors lies in the stack's state."""

    facts: EnvFacts
    action_space: gym.Space[Any]
    on_device: bool
    seconds: float
    """The time that the last rollout spent in envs on the host."""

    def open(self, lane: Lane) -> dict[str, np.ndarray]:
        """Start a lane's envs. -> its entries of the state, with `observation` [envs, features]."""

    def reopen(self, lane: Lane, saved: bytes | None) -> bool:
        """Restore what `save` gave. False where the envs have to be opened anew."""

    def save(self, lane: Lane) -> bytes | None:
        """What the state leaves out. None where the envs cannot be saved."""

    def is_movable(self, lane: Lane) -> bool:
        """Whether the lane's envs can be saved and reopened, and quickly."""

    def noise(self, lanes: Sequence[Lane], steps: int) -> Tensor:
        """What `begin` takes for a rollout: the envs' random numbers, with a row for each step."""

    def begin(self, lanes: Sequence[Lane], state: Tensors, noise: Tensor) -> None: ...

    def step(self, step: int, actions: Tensor) -> Tensor:
        """-> observations [runs, envs, features], valid until the next call."""

    def finish(self, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """-> rewards, terminated and done, [runs, steps, envs] each."""


def stack_envs(
    config: Config, count: int, source: EnvSource, device: torch.device, watch: StallWatch
) -> StackEnvs:
    """`count` envs for each run."""
    if env := guarded(watch, "", source.torch_env, config.env_config):
        granted_device(env.needs_gpu)
        return DeviceEnvs(env, config.params["model"], count, device, watch)
    return HostEnvs(config, count, source, device, watch)
