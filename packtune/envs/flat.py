"""Wraps a Gymnasium vector env in the flat form that both engines use, and catches its errors."""

import traceback
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, iterate

from packtune.envs.stalls import Stalled, StallWatch
from packtune.errors import describe_error, is_out_of_memory

Result = TypeVar("Result")


class EnvFailure(Exception):
    """The user's env raised or hung. It ends that run, and no retry would help."""


class EnvNotFinite(EnvFailure):
    """The env gave NaN or an infinity: the run has diverged."""


def call_env(watch: StallWatch, owner: str, call: Callable[..., Result], *args: Any) -> Result:
    """Call into an env's code, and turn an error or a hang into an `EnvFailure`.

    `owner` is the key of the run to blame for a hang. An out-of-memory error passes unchanged.
    """
    try:
        watch.begin(owner)
        result = call(*args)
        watch.end()
    except Stalled as error:
        watch.end()
        raise EnvFailure(str(error)) from None
    except (Exception, SystemExit) as error:
        watch.end()
        if is_out_of_memory(error):
            raise
        traceback.print_exc()
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = f"{frame.filename.rpartition('/')[2]}:{frame.lineno}"
        raise EnvFailure(f"the env raised {describe_error(error)} ({place})") from error
    return result


def flat_spaces(
    observations: gym.Space[Any], actions: gym.Space[Any], uint8: bool = False
) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action space that an env has once `FlatEnvs` wraps it."""
    if isinstance(actions, gym.spaces.Discrete):
        actions = gym.spaces.Discrete(int(actions.n))
    elif isinstance(actions, gym.spaces.Box):
        actions = gym.spaces.flatten_space(actions)
    size = gym.spaces.flatdim(observations)
    if uint8:
        return gym.spaces.Box(0, 255, (size,), np.uint8), actions
    return gym.spaces.Box(-np.inf, np.inf, (size,), np.float32), actions


class FlatEnvs(VectorEnv[Any, Any, Any]):
    """Wraps a vector env so that an engine sees flat observations and actions.

    Observations are vectors of float32, or of `uint8`. Discrete actions count from 0, and Box
    actions are flat.

    Whatever goes wrong in the env comes out as an `EnvFailure`.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(
        self, inner: VectorEnv[Any, Any, Any], watch: StallWatch, owner: str, uint8: bool
    ) -> None:
        self.inner, self._watch, self._owner = inner, watch, owner
        self.num_envs = inner.num_envs
        observations, actions = inner.single_observation_space, inner.single_action_space
        self._is_box = isinstance(observations, gym.spaces.Box)
        self._first_action = int(actions.start) if isinstance(actions, gym.spaces.Discrete) else 0
        self._action_box = actions if isinstance(actions, gym.spaces.Box) else None
        self.single_observation_space, self.single_action_space = flat_spaces(
            observations, actions, uint8
        )
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return call_env(self._watch, self._owner, self._reset, seed)

    def step(self, actions: Any) -> Any:
        return call_env(self._watch, self._owner, self._step, actions)

    def close_extras(self, **kwargs: Any) -> None:
        call_env(self._watch, self._owner, self.inner.close)

    def _reset(self, seed: int | None) -> tuple[np.ndarray, dict[str, Any]]:
        observations, info = self.inner.reset(seed=seed)
        return self._flatten(observations), info

    def _step(self, actions: Any) -> tuple[Any, ...]:
        if self._first_action:
            actions = np.asarray(actions) + self._first_action
        elif (box := self._action_box) is not None:
            actions = np.asarray(actions, box.dtype).reshape(self.num_envs, *box.shape)
        observations, rewards, terminated, truncated, info = self.inner.step(actions)
        return self._flatten(observations), rewards, terminated, truncated, info

    def _flatten(self, observations: Any) -> np.ndarray:
        if not self._is_box:
            space = self.inner.single_observation_space
            each = iterate(self.inner.observation_space, observations)
            observations = [gym.spaces.flatten(space, observation) for observation in each]
        flat = np.array(observations, self.single_observation_space.dtype)
        return flat.reshape(self.num_envs, -1)
