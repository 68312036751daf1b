"""A stack's `TorchEnv`: all envs of all runs in one call, with noise from each run's own stream."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.transfers import to_device
from packtune.sweeps.envs.flat import guarded
from packtune.sweeps.envs.source import facts_of
from packtune.sweeps.envs.torch_batch import Rows, start_rows, step_rows
from packtune.sweeps.envs.torch_env import TorchEnv
from packtune.sweeps.stalls import StallWatch


class DeviceEnvs:
    on_device, seconds = True, 0.0

    def __init__(
        self, env: TorchEnv, model: str, count: int, device: torch.device, watch: StallWatch
    ) -> None:
        self._env, self._count, self._device, self._watch = env, count, device, watch
        self.action_space: gym.Space[Any] = env.action_space
        self.facts = facts_of(env.observation_space, env.action_space)
        self._dtype = torch.uint8 if self.facts.keeps_uint8(model) else torch.float32

    def open(self, lane: Lane) -> dict[str, np.ndarray]:
        rows = guarded(self._watch, "", start_rows, self._env, self.noise([lane], 1)[0])
        observation = guarded(self._watch, "", self._observe, rows)[0]
        state = {"observation": observation, "env_state": rows.state, "env_age": rows.age}
        return {name: tensor.cpu().numpy() for name, tensor in state.items()}

    def reopen(self, lane: Lane, saved: bytes | None) -> bool:
        return True

    def save(self, lane: Lane) -> bytes | None:
        return b""

    def is_movable(self, lane: Lane) -> bool:
        return True

    def noise(self, lanes: Sequence[Lane], steps: int) -> Tensor:
        """[steps, runs x envs, noise_size]."""
        noise = np.empty((len(lanes), steps, self._count, self._env.noise_size), np.float32)
        for lane, out in zip(lanes, noise, strict=True):
            lane.streams[lane.env_stream].random(dtype=np.float32, out=out)
        return to_device(noise, self._device).transpose(0, 1).flatten(1, 2)

    def begin(self, lanes: Sequence[Lane], state: Tensors, noise: Tensor) -> None:
        self._rows = Rows(*(state[name].flatten(0, 1) for name in ("env_state", "env_age", "done")))
        self._drawn = noise
        self._outcomes: list[tuple[Tensor, Tensor, Tensor]] = []

    def step(self, step: int, actions: Tensor) -> Tensor:
        return guarded(self._watch, "", self._step, actions.flatten(0, 1), self._drawn[step])

    def finish(self, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        state["env_state"].copy_(self._rows.state.unflatten(0, (-1, self._count)))
        state["env_age"].copy_(self._rows.age.unflatten(0, (-1, self._count)))
        rewards, terminated, done = (
            torch.stack([each.view(-1, self._count) for each in column], dim=1)
            for column in zip(*self._outcomes, strict=True)
        )
        return rewards, terminated, done

    def _step(self, actions: Tensor, noise: Tensor) -> Tensor:
        if isinstance(self.action_space, gym.spaces.Discrete) and self.action_space.start:
            actions = actions + int(self.action_space.start)
        self._rows, reward, terminated = step_rows(self._env, self._rows, actions, noise)
        self._outcomes.append((reward, terminated, self._rows.done))
        return self._observe(self._rows)

    def _observe(self, rows: Rows) -> Tensor:
        observations = self._env.observe(rows.state).to(self._dtype)
        return observations.reshape(len(observations) // self._count, self._count, -1)
