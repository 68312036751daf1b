"""Steps a `TorchEnv`: on the device for the fused engine, and behind Gymnasium's interfaces."""

from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor

from packtune.envs.builtin.classic_control import ENV_CLASSES
from packtune.envs.granted_gpu import granted_device
from packtune.envs.torch_env import TorchEnv


class Rows(NamedTuple):
    """The state of a batch of envs, one row each.

    `state` is [B, S]. `age` [B] counts the steps into the episode, and `done` [B] marks the envs
    whose episode has just ended.
    """

    state: Tensor
    age: Tensor
    done: Tensor


def start_rows(env: TorchEnv, noise: Tensor) -> Rows:
    """Start an episode in one env for each row of `noise`."""
    state = env.reset(noise)
    age = state.new_zeros(len(state), dtype=torch.int64)
    return Rows(state, age, age > 0)


def step_rows(
    env: TorchEnv, rows: Rows, action: Tensor, noise: Tensor
) -> tuple[Rows, Tensor, Tensor]:
    """Step a batch of envs. Returns the new rows, the rewards and which envs terminated.

    As in Gymnasium, an env whose episode has just ended ignores its action and only resets.
    """
    state, reward, terminated = env.step(rows.state, action, noise)
    state = torch.where(rows.done[:, None], env.reset(noise), state)
    age, terminated = torch.where(rows.done, 0, rows.age + 1), terminated & ~rows.done
    done = terminated | (age >= env.max_episode_steps) if env.max_episode_steps else terminated
    return Rows(state, age, done), torch.where(rows.done, 0.0, reward), terminated


class _OnDevice:
    """Holds and steps a `TorchEnv`'s states for its two Gymnasium forms, with numpy in and out."""

    np_random: np.random.Generator
    rows: Rows

    def _attach(self, env: TorchEnv, count: int) -> None:
        self.torch_env, self._count, self.device = env, count, granted_device(env.needs_gpu)

    def _noise(self) -> Tensor:
        noise = self.np_random.random((self._count, self.torch_env.noise_size), np.float32)
        return torch.as_tensor(noise, device=self.device)

    def _observe(self) -> np.ndarray:
        observations = self.torch_env.observe(self.rows.state).cpu().numpy()
        return observations.astype(self.torch_env.observation_space.dtype)

    def _start(self) -> np.ndarray:
        self.rows = start_rows(self.torch_env, self._noise())
        return self._observe()

    def _advance(self, actions: Any) -> tuple[np.ndarray, ...]:
        discrete = isinstance(self.torch_env.action_space, gym.spaces.Discrete)
        action = torch.tensor(np.asarray(actions), device=self.device)
        action = action.long() if discrete else action.float().reshape(self._count, -1)
        self.rows, reward, terminated = step_rows(self.torch_env, self.rows, action, self._noise())
        results = reward, terminated, self.rows.done & ~terminated
        return self._observe(), *(result.cpu().numpy() for result in results)


class SingleTorchEnv(gym.Env[Any, Any], _OnDevice):
    """A `TorchEnv` as one Gymnasium env."""

    def __init__(self, env: TorchEnv) -> None:
        self._attach(env, 1)
        self.observation_space, self.action_space = env.observation_space, env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._start()[0], {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observations, rewards, terminated, truncated = self._advance([action])
        return observations[0], float(rewards[0]), bool(terminated[0]), bool(truncated[0]), {}


class VectorTorchEnv(VectorEnv[Any, Any, Any], _OnDevice):
    """A `TorchEnv` as a Gymnasium vector env."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(self, env: TorchEnv, num_envs: int) -> None:
        self._attach(env, num_envs)
        self.num_envs = num_envs
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.observation_space = batch_space(env.observation_space, num_envs)
        self.action_space = batch_space(env.action_space, num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        return self._start(), {}

    def step(self, actions: Any) -> Any:
        return *self._advance(actions), {}


def make_single(env_id: str, **env_config: Any) -> SingleTorchEnv:
    """The entry point by which `gymnasium.make` builds a built-in env."""
    return SingleTorchEnv(ENV_CLASSES[env_id](**env_config))


def make_vector(env_id: str, num_envs: int, **env_config: Any) -> VectorTorchEnv:
    """The entry point by which `gymnasium.make_vec` builds a built-in env."""
    return VectorTorchEnv(ENV_CLASSES[env_id](**env_config), num_envs)
