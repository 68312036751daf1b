"""Finds what `packtune init` should write for an env: wrappers, metrics and a number of envs.

Whatever goes wrong here is passed over, since the check before a sweep reports it properly.
"""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from packtune.envs.failures import EnvMistake
from packtune.envs.inspection.random_play import Player, time_limit
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.actions import as_keys
from packtune.envs.spaces.facts import filter_for, spaces_of, unusable_parts
from packtune.envs.stepping.stalls import Stalled
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.metrics import Metric
from packtune.search_spaces.schema.wrappers import Wrapper
from packtune.user_code import trying_user_code

# By convention `is_success` judges an episode's end, while `success` marks the steps at the goal.
_OUTCOMES = (
    Metric("is_success"),
    Metric("success", "max"),
    Metric("solved", "max"),
    Metric("crashed", "max"),
)
_EPISODES, _STEPS, _SECONDS = 3, 1000, 2.0
_MISSIONS, _MORE_ENVS = 32, 16
# FlatObsWrapper's room by default, and enough for BabyAI's longest: four tasks with two objects.
_USUAL_MISSION, _LONGEST_MISSION = 96, 336


class NeededWrapper(NamedTuple):
    wrapper: Wrapper
    reason: str


@contextlib.contextmanager
def _trying(stall_seconds: float) -> Iterator[None]:
    with (
        contextlib.suppress(Exception, SystemExit, Stalled),
        trying_user_code(),
        time_limit(stall_seconds),
    ):
        yield


def needed_count(env: RunEnv, stall_seconds: float) -> int | None:
    """The next larger number of envs that a vector env accepts, if it refuses the usual one."""
    for count in range(env.count, env.count + _MORE_ENVS):
        may_help = False
        with _trying(stall_seconds):
            kind = kind_of(replace(env, count=count), stall_seconds)
            if may_help := not kind.takes_any_count:
                kind.sample().close()
            return None if count == env.count else count
        if not may_help:
            break
    return None


def needed_wrapper(env: RunEnv, stall_seconds: float) -> NeededWrapper | None:
    """The wrapper that makes an observation usable, where some of it is not numbers."""
    with _trying(stall_seconds), contextlib.closing(kind_of(env).sample()) as built:
        space = spaces_of(built)[0]
        unusable = unusable_parts(space)
        if [type(each).__module__.partition(".")[0] for each in unusable.values()] == ["minigrid"]:
            return _for_missions(built)
        if unusable and isinstance(built, gym.Env) and (wrapper := filter_for(space)):
            parts = ", ".join(f"observation{as_keys(path)}" for path in unusable)
            return NeededWrapper(wrapper, f"hides {parts}, which is no vector of numbers")
    return None


def _for_missions(env: Any) -> NeededWrapper:
    """Choose MiniGrid's wrapper: one that encodes the mission's text only if that ever changes."""
    missions, until = set(), time.monotonic() + _SECONDS
    for seed in range(_MISSIONS):
        missions.add(env.reset(seed=seed)[0]["mission"])
        if time.monotonic() > until and seed >= 8:
            break
    if len(missions) == 1:
        reason = "leaves out the mission's text, which never changes"
        return NeededWrapper(Wrapper("minigrid.wrappers:ImgObsWrapper"), reason)
    is_long = 2 * max(map(len, missions)) > _USUAL_MISSION
    room = {"maxStrLen": _LONGEST_MISSION} if is_long else {}
    reason = "encodes the mission's text, which differs by episode"
    return NeededWrapper(Wrapper("minigrid.wrappers:FlatObsWrapper", room), reason)


def outcome_metrics(env: RunEnv, stall_seconds: float) -> list[Metric]:
    """Find flags such as `is_success` in an examined env's `info`, by playing it at random."""
    if kind_of(env).why_no_info or env.facts.threaded:
        return []
    if (keys := env.facts.info_keys) is not None and not any(m.name in keys for m in _OUTCOMES):
        return []
    seen: dict[Metric, list[float]] = {each: [] for each in _OUTCOMES}
    with _trying(stall_seconds), kind_of(env).player() as player:
        until = time.monotonic() + _SECONDS
        player.reset()
        episodes = 0
        for _ in range(_STEPS):
            player.step()
            for metric, values in seen.items():
                values += _values_of(metric, player)
            episodes += player.is_done
            if episodes == _EPISODES or time.monotonic() > until:
                break
    return [
        replace(metric, default=0) if np.isnan(values).any() else metric
        for metric, values in seen.items()
        if (given := {each for each in values if not np.isnan(each)}) and given <= {0, 1}
    ]


def _values_of(metric: Metric, player: Player) -> list[float]:
    """A metric in each env's last `info`: NaN if it is missing, and infinity if it is no number."""
    try:
        return player.metric_values([metric])[:, 0].tolist()
    except EnvMistake:
        return [np.inf]
