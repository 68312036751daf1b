"""A run's envs as the vector env that RLlib's runner steps, with spaces that RLlib can handle."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete, Tuple
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from packtune.envs.failures import EnvNotFinite
from packtune.envs.spaces.actions import axes_of, choices_of, holds_whole_numbers, leaves, part_at
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.hosts import InProcess
from packtune.envs.stepping.metrics import episode_values, new_totals, wanted_info
from packtune.envs.stepping.run_envs import EnvsWanted
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.search_spaces.schema.metrics import Metric
from packtune.store.runs.scores import Episode


def flat_spaces(
    observations: gym.Space[Any], actions: gym.Space[Any], uint8: bool = False
) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The spaces that RLlib is shown in place of an env's own: flat observations, plain actions."""
    size = gym.spaces.flatdim(observations)
    if uint8:
        return Box(0, 255, (size,), np.uint8), _plain(actions)
    return Box(-np.inf, np.inf, (size,), np.float32), _plain(actions)


def _plain(space: Any) -> gym.Space[Any]:
    """Simplify an action space for RLlib: flat arrays, choices from 0, and floats in every Box."""
    if isinstance(space, Dict):
        return Dict([(key, _plain(part)) for key, part in space.items()])
    if isinstance(space, Tuple):
        return Tuple(map(_plain, space))
    if isinstance(space, Discrete):
        return Discrete(int(space.n))
    if not isinstance(space, Box):
        return MultiDiscrete(list(choices_of(space)))
    if not holds_whole_numbers(space):
        return gym.spaces.flatten_space(space)
    low = np.where(space.bounded_below, space.low - 0.5, -np.inf)
    high = np.where(space.bounded_above, space.high + 0.5, np.inf)
    return Box(low.ravel().astype(np.float32), high.ravel().astype(np.float32))


class ActionFlattener:
    """Converts RLlib's actions to the flat rows that our envs take; see envs/spaces/actions.py.

    RLlib keeps an action within a Box only if that is bounded on all sides. The others are clipped
    here, unless the config has turned both scaling and clipping off.
    """

    def __init__(self, space: gym.Space[Any], config: Any) -> None:
        parts = sorted(leaves(space), key=lambda part: isinstance(part[1], Box))
        self._paths, self._axes = [path for path, _ in parts], axes_of(space)
        self._clips = (config.normalize_actions or config.clip_actions) and len(self._axes.low)

    def __call__(self, actions: Any, count: int) -> np.ndarray:
        columns = [np.reshape(part_at(actions, path), (count, -1)) for path in self._paths]
        flat = np.concatenate(columns, axis=1, dtype=float)
        if self._clips:
            axes = flat[:, -len(self._axes.low) :]
            axes.clip(self._axes.low, self._axes.high, out=axes)
        return flat


class EpisodeTally:
    """Tracks the return and length so far of each env's episode, in arrays of [runs, envs]."""

    def __init__(self, runs: int, envs: int) -> None:
        self.returns, self.lengths = np.zeros((runs, envs)), np.zeros((runs, envs), np.int64)

    def add(self, rewards: np.ndarray, done: np.ndarray, real: np.ndarray) -> list[list[Episode]]:
        """Count a stretch of steps. Returns each run's finished episodes, by time and then by env.

        All arguments are [steps, runs, envs]. `real` is false on a step that only resets an env.
        """
        returns, lengths = np.empty(rewards.shape), np.empty(rewards.shape, np.int64)
        rewards, going = np.where(real, rewards, 0), ~done
        with np.errstate(invalid="ignore", over="ignore"):
            for step in range(len(rewards)):
                self.returns = np.add(self.returns, rewards[step], out=returns[step]) * going[step]
                self.lengths = np.add(self.lengths, real[step], out=lengths[step]) * going[step]
        ended = (done & real).swapaxes(0, 1)
        columns = (each.swapaxes(0, 1)[ended].tolist() for each in (returns, lengths))
        flat: list[Episode] = list(zip(*columns, strict=True))
        ends = ended.sum(axis=(1, 2)).cumsum().tolist()
        return [flat[start:end] for start, end in zip([0, *ends], ends, strict=False)]


class CountingEnvs(VectorEnv[Any, Any, Any]):
    """The vector env that RLlib steps. It counts steps and episodes, as RLlib gives only means.

    Whatever goes wrong in the env comes out as an `EnvFailure`.
    """

    metadata: ClassVar = {"autoreset_mode": AutoresetMode.NEXT_STEP}  # type: ignore[misc]

    def __init__(
        self,
        host: InProcess,
        owner: str,
        count: int,
        params: AlgorithmParams,
        config: Any,
        metrics: Sequence[Metric] = (),
    ) -> None:
        wanted = EnvsWanted(count, 0, threads=params.num_env_threads, info=wanted_info(metrics))
        self._envs, self.num_envs = host.open(owner, wanted), count
        observations, actions = self._envs.envs.spaces
        facts = facts_of(observations, actions)
        uint8 = facts.keeps_uint8(params.model)
        self._latest = replace(wanted, features=facts.observation_size, uint8=uint8).blank()
        self._flatten = ActionFlattener(actions, config)
        self._clips_rewards = isinstance(params, PolicyGradientParams) and params.clip_rewards
        self.single_observation_space, self.single_action_space = flat_spaces(
            observations, actions, uint8
        )
        self.observation_space = batch_space(self.single_observation_space, count)
        self.action_space = batch_space(self.single_action_space, count)
        self.steps = 0
        self.episodes: tuple[Episode, ...] = ()
        self._metrics = metrics
        self.metrics: list[dict[str, np.ndarray]] = []
        self._pending: list[tuple[np.ndarray, ...]] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        self.settle()
        self._tally, self._done = EpisodeTally(1, self.num_envs), np.zeros(self.num_envs, bool)
        self._totals = new_totals(self._metrics, 1, self.num_envs)
        self._envs.reset(seed, self._latest)
        return self._latest.observations.copy(), {}

    def step(self, actions: Any) -> Any:
        self._envs.step(self._flatten(actions, self.num_envs), self._latest)
        observations, outcomes = self._latest.observations.copy(), self._latest.outcomes
        rewards, scores, terminated, truncated = (
            outcomes[name].copy() for name in ("reward", "score", "terminated", "truncated")
        )
        is_finite = observations.dtype == np.uint8 or np.isfinite(observations).all()
        if not (is_finite and np.isfinite(rewards + scores).all()):
            raise EnvNotFinite("the env gave a reward or an observation that is not finite")
        real, self._done = ~self._done, terminated | truncated
        self._pending.append(
            (scores, self._done, real, *(each.copy() for each in self._latest.info.values()))
        )
        rewards = np.sign(rewards) if self._clips_rewards else rewards
        return observations, rewards, terminated, truncated, {}

    def settle(self) -> None:
        """Add the steps taken since the last call to `steps`, `episodes` and `metrics`."""
        if self._pending:
            rewards, done, real, *values = (
                np.stack(c)[:, None] for c in zip(*self._pending, strict=True)
            )
            self.episodes += tuple(self._tally.add(rewards, done, real)[0])
            if values:
                by_run = (each.swapaxes(0, 1) for each in (*values, done, real))
                self.metrics.append(episode_values(self._metrics, self._totals, *by_run))
            self.steps += int(real.sum())
            self._pending = []

    def close_extras(self, **kwargs: Any) -> None:
        if hasattr(self, "_envs"):
            self._envs.close()
