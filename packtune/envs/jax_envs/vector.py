"""A JAX env as a Gymnasium vector env on the CPU, for random play and for playing a policy."""

import time
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space, concatenate, create_empty_array

from packtune.envs.inspection.timing import episode_steps
from packtune.envs.jax_envs.programs import TiledEnvs, first_words, in_whole_tiles
from packtune.envs.jax_envs.rows import INFO, REWARD, TERMINATED, TRUNCATED, RowEnv
from packtune.envs.spaces.actions import axes_of, leaves, part_at
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.env_facts import EnvTiming

_TIMED_ENVS, _TIMED_SECONDS, _FEWEST_STEPS = 256, 0.15, 4


class VectorJaxEnv(VectorEnv[Any, Any, Any]):
    """It steps through the code that trains, given the same `tile`. Its first reset compiles."""

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.SAME_STEP}  # type: ignore[misc]

    def __init__(self, env: RowEnv, count: int, tile: int) -> None:
        self._env, self._tile, self.num_envs = env, tile, count
        self.single_observation_space, self.single_action_space = observations, actions = env.spaces
        self.observation_space = batch_space(observations, count)
        self.action_space = batch_space(actions, count)
        self._parts = sorted(leaves(actions), key=lambda part: isinstance(part[1], gym.spaces.Box))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        count = in_whole_tiles(self.num_envs, self._tile)
        self._tiles = TiledEnvs(self._env, self._tile, count)
        self._actions = self._tiles.load(first_words(self._env, seed, count))[: self.num_envs]
        return self._batch(self._tiles.advance(is_first=True).observations), {}

    def step(self, actions: Any) -> Any:
        columns = [
            np.reshape(part_at(actions, path), (self.num_envs, -1)) - getattr(leaf, "start", 0)
            for path, leaf in self._parts
        ]
        self._actions[:] = np.concatenate(columns, axis=1)
        rows = self._tiles.advance()
        outcomes = rows.outcomes[: self.num_envs].T.copy()
        info = dict(zip(self._env.info_keys, outcomes[INFO:], strict=True))
        terminated, truncated = outcomes[TERMINATED] > 0, outcomes[TRUNCATED] > 0
        finals = {FINAL: self._each(rows.finals)} if (terminated | truncated).any() else {}
        return (
            self._batch(rows.observations),
            outcomes[REWARD],
            terminated,
            truncated,
            info | finals,
        )

    def _each(self, flat: np.ndarray) -> list[Any]:
        space = self.single_observation_space
        return [gym.spaces.unflatten(space, row) for row in flat[: self.num_envs].copy()]

    def _batch(self, flat: np.ndarray) -> Any:
        space = self.single_observation_space
        return concatenate(space, self._each(flat), create_empty_array(space, self.num_envs))


def timing_of(env: RowEnv, tile: int) -> EnvTiming:
    """Time one env's step under random play, among so many that the call counts for little."""
    count, random = in_whole_tiles(_TIMED_ENVS, tile), np.random.default_rng(0)
    tiles, (low, high, centre, radius) = TiledEnvs(env, tile, count), axes_of(env.spaces[1])
    actions, choices = tiles.load(first_words(env, 0, count)), env.facts.choices
    tiles.advance(is_first=True)
    ages, ends, times = np.zeros(count, int), list[int](), list[float]()
    while len(times) < _FEWEST_STEPS or sum(times) < _TIMED_SECONDS:
        axes = centre + radius * random.uniform(-1, 1, (count, len(low)))
        actions[:, : len(choices)] = random.integers(0, choices, (count, len(choices)))
        actions[:, len(choices) :] = axes.clip(low, high)
        began = time.process_time()
        ended = tiles.advance().outcomes[:, [TERMINATED, TRUNCATED]].any(axis=1)
        times.append(max(time.process_time() - began, 1e-6))
        ends, ages = ends + (ages[ended] + 1).tolist(), np.where(ended, 0, ages + 1)
    seconds = float(np.median(times)) / count
    return EnvTiming(seconds, seconds, episode_steps(env.env.time_limit, ends, len(times)))
