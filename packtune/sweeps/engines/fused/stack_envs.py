"""The envs of a whole stack: Gymnasium's on the host, or a `TorchEnv` on the device."""

import contextlib
import io
import pickle
from collections.abc import Sequence
from typing import Any, Protocol

import cloudpickle
import gymnasium as gym
import numpy as np
import torch
from gymnasium.utils import EzPickle
from torch import Tensor

from packtune.search_spaces.configs import Config
from packtune.sweeps.devices import granted_device
from packtune.sweeps.engines.base import Site
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.envs.flat import EnvFailure, FlatEnvs, guarded
from packtune.sweeps.envs.torch_batch import Rows, start_rows, step_rows
from packtune.sweeps.envs.torch_env import TorchEnv
from packtune.sweeps.seeding import derived_seed
from packtune.sweeps.stalls import StallWatch

Tensors = dict[str, Tensor]


class StackEnvs(Protocol):
    """Between rollouts, what an env keeps in tensors lies in the stack's state."""

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]

    def open(self, lane: Lane) -> dict[str, np.ndarray]:
        """Start a lane's envs. -> its entries of the state, with `observation` [envs, features]."""

    def reopen(self, lane: Lane, saved: bytes | None) -> bool:
        """Restore what `save` gave. False where the envs have to be opened anew."""

    def save(self, lane: Lane) -> bytes | None:
        """What the state leaves out. None where the envs cannot be saved."""

    def begin(self, lanes: Sequence[Lane], state: Tensors, steps: int) -> None: ...

    def step(self, step: int, actions: Tensor) -> Tensor:
        """-> observations [runs, envs, features], valid until the next call."""

    def finish(self, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        """-> rewards, terminated and done, [runs, steps, envs] each."""


def stack_envs(
    config: Config, count: int, site: Site, device: torch.device, watch: StallWatch
) -> StackEnvs:
    """`count` envs for each run."""
    if env := guarded(watch, "", site.env.torch_env, config.env_config):
        granted_device(env.needs_gpu)
        return DeviceEnvs(env, count, device, watch)
    return HostEnvs(config, count, site, device, watch)


class _StatePickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, EzPickle):
            raise pickle.PicklingError("this env pickles its arguments, not its state")
        return super().reducer_override(value)


class HostEnvs:
    """A vector env for each run, so that its random stream and its faults are its own."""

    def __init__(
        self, config: Config, count: int, site: Site, device: torch.device, watch: StallWatch
    ) -> None:
        self._site, self._device, self._watch = site, device, watch
        self._env_config = config.env_config
        sample = guarded(watch, "", site.env.vector, self._env_config, 1)
        self.observation_space = sample.single_observation_space
        self.action_space = sample.single_action_space
        self._shape = count, gym.spaces.flatdim(self.observation_space)
        guarded(watch, "", sample.close)

    def open(self, lane: Lane) -> dict[str, np.ndarray]:
        observation, key = np.zeros(self._shape, np.float32), lane.run.key
        try:
            if lane.active:
                count = self._shape[0]
                inner = guarded(self._watch, key, self._site.env.vector, self._env_config, count)
                lane.envs = FlatEnvs(inner, self._watch, key)
                seed = derived_seed(lane.run.seed, lane.env_stream, lane.steps)
                observation[:] = lane.envs.reset(seed=seed)[0]
        except EnvFailure as failure:
            lane.failure = str(failure)
        return {"observation": observation}

    def reopen(self, lane: Lane, saved: bytes | None) -> bool:
        with contextlib.suppress(EnvFailure):
            if saved is not None:
                inner = guarded(self._watch, lane.run.key, pickle.loads, saved)
                lane.envs = FlatEnvs(inner, self._watch, lane.run.key)
        return lane.envs is not None

    def save(self, lane: Lane) -> bytes | None:
        assert lane.envs is not None
        content = io.BytesIO()
        try:
            _StatePickler(content).dump(lane.envs.inner)
        except Exception:
            return None
        return content.getvalue()

    def begin(self, lanes: Sequence[Lane], state: Tensors, steps: int) -> None:
        self._lanes = lanes
        self._observations = np.zeros((len(lanes), *self._shape), np.float32)
        self._rewards = np.zeros((len(lanes), steps, self._shape[0]))
        self._terminated, self._truncated = np.zeros((2, *self._rewards.shape), bool)

    def step(self, step: int, actions: Tensor) -> Tensor:
        chosen = actions.cpu().numpy()
        for index, lane in enumerate(self._lanes):
            if lane.envs is None or lane.failure:
                continue
            try:
                (
                    self._observations[index],
                    self._rewards[index, step],
                    self._terminated[index, step],
                    self._truncated[index, step],
                    _,
                ) = lane.envs.step(chosen[index])
            except EnvFailure as failure:
                lane.failure = str(failure)
        return torch.from_numpy(self._observations).to(self._device)

    def finish(self, state: Tensors) -> tuple[Tensor, Tensor, Tensor]:
        arrays = self._rewards, self._terminated, self._terminated | self._truncated
        rewards, terminated, done = (torch.from_numpy(each).to(self._device) for each in arrays)
        return rewards, terminated, done


class DeviceEnvs:
    """All envs of all runs in one call, with noise from each run's own stream."""

    def __init__(self, env: TorchEnv, count: int, device: torch.device, watch: StallWatch) -> None:
        self._env, self._count, self._device, self._watch = env, count, device, watch
        self.observation_space: gym.Space[Any] = env.observation_space
        self.action_space: gym.Space[Any] = env.action_space

    def open(self, lane: Lane) -> dict[str, np.ndarray]:
        rows = guarded(self._watch, "", start_rows, self._env, self._noise([lane], 1)[0])
        observation = guarded(self._watch, "", self._observe, rows)[0]
        state = {"observation": observation, "env_state": rows.state, "env_age": rows.age}
        return {name: tensor.cpu().numpy() for name, tensor in state.items()}

    def reopen(self, lane: Lane, saved: bytes | None) -> bool:
        return True

    def save(self, lane: Lane) -> bytes | None:
        return b""

    def begin(self, lanes: Sequence[Lane], state: Tensors, steps: int) -> None:
        self._rows = Rows(*(state[name].flatten(0, 1) for name in ("env_state", "env_age", "done")))
        self._drawn = self._noise(lanes, steps)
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
        observations = self._env.observe(rows.state).float()
        return observations.reshape(len(observations) // self._count, self._count, -1)

    def _noise(self, lanes: Sequence[Lane], steps: int) -> Tensor:
        """[steps, runs x envs, noise_size]."""
        noise = np.empty((len(lanes), steps, self._count, self._env.noise_size), np.float32)
        for lane, out in zip(lanes, noise, strict=True):
            lane.streams[lane.env_stream].random(dtype=np.float32, out=out)
        return torch.from_numpy(noise).to(self._device).transpose(0, 1).flatten(1, 2)
