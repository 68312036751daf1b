"""Finds out whether a searched setting changes an env's rewards, which makes scores unfair."""

import contextlib
import time
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.envs.inspection.random_play import Player, as_bytes, time_limit
from packtune.envs.kinds.registry import kind_of
from packtune.envs.stepping.stalls import Stalled
from packtune.envs.wrappers import reward_tap
from packtune.search_spaces.configs import RunEnv

_STEPS, _SECONDS = 300, 1.0
Step = tuple[bytes, float]
"""A step's action, observation and flags as bytes, and its raw reward."""


class _Recorder(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gym.Env[Any, Any]) -> None:
        super().__init__(env)
        self._tap = reward_tap(env)
        self.steps: list[Step] = []

    def step(self, action: Any) -> Any:
        before = self._tap.total if self._tap else 0
        observation, reward, terminated, truncated, _ = result = self.env.step(action)
        flat = np.asarray(gym.spaces.flatten(self.observation_space, observation))
        paid = self._tap.total - before if self._tap else np.asarray(reward, float).item()
        self.steps.append((flat.tobytes() + as_bytes(action, terminated, truncated), paid))
        return result


def _random_play(env: RunEnv, stall_seconds: float) -> list[Step]:
    """Record seeded random steps. Empty if that fails, as this machine need not suit the env."""
    with contextlib.suppress(Exception, SystemExit, Stalled), time_limit(stall_seconds):
        return _play_of_agents(env) if env.facts.agents else _play_of_one(env)
    return []


def _play_of_agents(env: RunEnv) -> list[Step]:
    steps: list[Step] = []
    with kind_of(env).player() as player:
        player.reset()
        until = time.monotonic() + _SECONDS
        while len(steps) < _STEPS and time.monotonic() < until:
            steps.append((player.step().tobytes() + player.seen(), player.out.outcomes["score"][0]))
    return steps


def _play_of_one(env: RunEnv) -> list[Step]:
    if env.facts.is_vector:
        return []
    with contextlib.closing(_Recorder(kind_of(env).sample())) as recorder:
        player, until = Player(recorder, env.facts), time.monotonic() + _SECONDS
        player.reset()
        while len(recorder.steps) < _STEPS and time.monotonic() < until:
            player.step()
        return recorder.steps


def _pays_otherwise(first: Sequence[Step], second: Sequence[Step]) -> bool:
    pairs = list(zip(first, second, strict=False))
    is_same_play = all(ours[0] == theirs[0] for ours, theirs in pairs)
    return is_same_play and not all(np.isclose(ours[1], theirs[1]) for ours, theirs in pairs)


def rewards_differ(envs: Sequence[RunEnv], stall_seconds: float) -> bool:
    """Whether two of these envs reward the same random actions, in the same states, differently.

    False proves nothing: random play may never come to a reward that differs.
    """
    first = _random_play(envs[0], stall_seconds)
    others = (_random_play(each, stall_seconds) for each in envs[1:])
    if not any(_pays_otherwise(first, each) for each in others):
        return False
    # Unless the env's rewards ignore its seed.
    return not _pays_otherwise(first, _random_play(envs[0], stall_seconds))
