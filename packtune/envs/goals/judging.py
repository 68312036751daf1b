"""Asks a goal env what a step would have earned, had the goal been another."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.envs.wrappers import layers_of
from packtune.hyperparameters.env_facts import Goals

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
REWARD, TERMINATED = "compute_reward", "compute_terminated"
Info = Mapping[str, Any]


def layer_with(env: Any, method: str) -> Any:
    """The outermost of an env's wrappers that has this method, or the env itself, or None."""
    return next((each for each in layers_of(env) if callable(getattr(each, method, None))), None)


def is_array(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Box | gym.spaces.MultiBinary)


class Judge:
    """Calls the `compute_reward` and any `compute_terminated` of an env that is never stepped.

    Goals are flat float32 rows, as a replay buffer has them. The env gets them in its own spaces.
    """

    def __init__(self, env: gym.Env[Any, Any], facts: Goals) -> None:
        observation, info = env.reset(seed=0)
        assert isinstance(env.observation_space, gym.spaces.Dict)
        self._facts, self._space = facts, env.observation_space[DESIRED]
        self.methods: dict[str, Callable[..., Any]] = {
            name: getattr(layer, name)
            for name in (REWARD, TERMINATED)
            if (layer := layer_with(env, name)) is not None
        }
        # Anything else that it raises may come from the `info` of a reset, which is not a step's.
        with contextlib.suppress(Exception):
            try:
                self.methods[TERMINATED](observation[ACHIEVED], observation[DESIRED], info)
            except NotImplementedError:
                del self.methods[TERMINATED]

    def _in_space(self, rows: np.ndarray) -> Any:
        if is_array(space := self._space):
            return rows.reshape(len(rows), *space.shape or ()).astype(space.dtype)
        return [gym.spaces.unflatten(space, row) for row in rows]

    def singly(
        self, method: str, achieved: np.ndarray, goals: np.ndarray, infos: Sequence[Info]
    ) -> np.ndarray:
        """Call a method once for each of `goals` [steps, count, size]. Gives [steps, count]."""
        call, count = self.methods[method], goals.shape[1]
        pairs = zip(*self._pairs(achieved, goals), strict=True)
        answers = [call(*pair, infos[index // count]) for index, pair in enumerate(pairs)]
        return np.array(answers, float).reshape(goals.shape[:2])

    def at_once(self, method: str, achieved: np.ndarray, goals: np.ndarray) -> np.ndarray:
        """As `singly`, in one call. A single answer holds for all, as from `return False`."""
        answers = np.empty(goals.shape[:2])
        answers.reshape(-1)[:] = np.ravel(self.methods[method](*self._pairs(achieved, goals), {}))
        return answers

    def _pairs(self, achieved: np.ndarray, goals: np.ndarray) -> tuple[Any, Any]:
        repeated = achieved.repeat(goals.shape[1], axis=0)
        return self._in_space(repeated), self._in_space(goals.reshape(repeated.shape))

    def _ask(
        self, method: str, achieved: np.ndarray, goals: np.ndarray, infos: Sequence[Info]
    ) -> np.ndarray:
        if method in self._facts.vectorised:
            return self.at_once(method, achieved, goals)
        return self.singly(method, achieved, goals, infos)

    def outcomes(
        self, achieved: np.ndarray, goals: np.ndarray, infos: Sequence[Info]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Each step's reward under each of its `goals`, and whether it may end there.

        With no `compute_terminated`, it may end where a sparse reward is that of a goal achieved.
        """
        if TERMINATED in self.methods:
            rewards = self._ask(REWARD, achieved, goals, infos)
            return rewards, self._ask(TERMINATED, achieved, goals, infos) != 0
        if not self._facts.is_sparse:
            return self._ask(REWARD, achieved, goals, infos), np.zeros(goals.shape[:2], bool)
        rewards = self._ask(REWARD, achieved, np.hstack([goals, achieved[:, None]]), infos)
        return rewards[:, :-1], rewards[:, :-1] >= rewards[:, -1:]
