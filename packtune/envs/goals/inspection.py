"""Recognises a goal env, and finds out by playing it how its steps can be relabelled."""

import contextlib
import itertools
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from packtune.envs.goals.judging import (
    ACHIEVED,
    DESIRED,
    REWARD,
    Info,
    Judge,
    is_array,
    layer_with,
)
from packtune.envs.inspection.random_play import Build, Player
from packtune.envs.stepping.stalls import Stalled
from packtune.envs.wrappers import layers_of
from packtune.errors import error_and_place, short_repr
from packtune.hyperparameters.env_facts import EnvFacts, Goals, InfoKey

_FEWEST_STEPS, _MOST_STEPS, _SECONDS = 8, 200, 2.0
# Episodes are cut short, to see many goals: random play may never move what it is to move.
_EPISODE_STEPS = (2, 2, 4, 8, 16, 48)
_OWN_METHOD = f"remove it, or give it a {REWARD} of its own"


class _Unsuited(Exception):
    """Hindsight replay would learn from wrong rewards in this env."""


class _Step(NamedTuple):
    """One step of random play. Goals are flat: the one achieved, and those shown around it."""

    achieved: np.ndarray
    desired: list[np.ndarray]
    reward: float
    info: Info


class _NotingInfo(dict[str, Any]):
    """An `info` that adds each key that is read from it to `keys_read`."""

    def __init__(self, info: Info, keys_read: set[str]) -> None:
        super().__init__(info)
        self._note = keys_read.add

    def __getitem__(self, key: str) -> Any:
        self._note(key)
        return super().__getitem__(key)

    def __contains__(self, key: Any) -> bool:
        self._note(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        return super().__getitem__(key) if key in self else default


class _Recorder(gym.Wrapper[Any, Any, Any, Any]):
    """Keeps the `latest` observation, reward and info that have come out of an env."""

    latest: tuple[Any, float, Info]

    def reset(self, **options: Any) -> Any:
        observation, info = self.env.reset(**options)
        self.latest = observation, 0.0, info
        return observation, info

    def step(self, action: Any) -> Any:
        observation, reward, *_, info = result = self.env.step(action)
        self.latest = observation, np.asarray(reward, float).item(), dict(info)
        return result

    def goal(self, key: str) -> np.ndarray:
        space: Any = self.observation_space
        return np.array(gym.spaces.flatten(space[key], self.latest[0][key]), np.float32)


def goals_of(build: Build, facts: EnvFacts) -> Goals | None:
    """The facts of an env whose observation has both goals; None for any other env."""
    sizes = {entry.key: entry.size for entry in facts.entries}
    if not {ACHIEVED, DESIRED} <= sizes.keys():
        return None
    if facts.is_vector:
        return Goals(fault="it is a vector env; name the plain env that it is made of")
    if sizes[ACHIEVED] != sizes[DESIRED]:
        return Goals(fault=f"its {ACHIEVED} and its {DESIRED} differ in size")
    if facts.mistake or facts.trouble:
        return Goals()
    # An env that fails in play has its error reported by the run, which may be on another machine.
    with contextlib.suppress(Exception, SystemExit, Stalled), contextlib.closing(build()) as env:
        try:
            return _examined(env, list(_random_play(env, facts)))
        except _Unsuited as fault:
            return Goals(fault=str(fault))
    return Goals()


def _random_play(env: Any, facts: EnvFacts) -> Iterator[_Step]:
    """Play, and check that goals and rewards pass unchanged through all wrappers of the method."""
    if (owner := layer_with(env, REWARD)) is None:
        raise _Unsuited(f"it has no method {REWARD}(achieved_goal, desired_goal, info)")
    layers = layers_of(env)
    wrappers = layers[: layers.index(owner)]
    for wrapper in wrappers:
        if isinstance(wrapper, gym.RewardWrapper):
            raise _Unsuited(f"its wrapper {type(wrapper).__name__} changes rewards; {_OWN_METHOD}")
        wrapper.env = _Recorder(wrapper.env)
    outer, until = _Recorder(env), time.monotonic() + _SECONDS
    # No episode has the seed 0, with which the env is reset for judging.
    episodes, left = enumerate(itertools.cycle(_EPISODE_STEPS), start=1), 0
    for number in range(_MOST_STEPS):
        if number >= _FEWEST_STEPS and time.monotonic() > until:
            return
        if not left:
            seed, left = next(episodes)
            player = Player(outer, facts, seed)
            player.reset()
        before = outer.goal(DESIRED)
        player.step()
        left = 0 if player.is_done else left - 1
        if wrappers and (changed := _difference(outer, wrappers[-1].env)):
            name = next(type(each).__name__ for each in wrappers if _difference(outer, each.env))
            raise _Unsuited(f"its wrapper {name} changes {changed}; {_OWN_METHOD}")
        yield _Step(outer.goal(ACHIEVED), [before, outer.goal(DESIRED)], *outer.latest[1:])


def _difference(outer: _Recorder, inner: _Recorder) -> str | None:
    for key in (ACHIEVED, DESIRED):
        # An inner env that shows no goals leaves it to the check of rewards.
        with contextlib.suppress(LookupError, TypeError):
            ours, theirs = outer.goal(key), inner.goal(key)
            if ours.shape != theirs.shape or not np.allclose(ours, theirs):
                return "goals"
    return None if np.isclose(outer.latest[1], inner.latest[1]) else "rewards"


def _examined(env: Any, steps: Sequence[_Step]) -> Goals:
    """Judge the steps anew, after a reset: under their own goals, and those that they achieved."""
    judge, keys_read = Judge(env, Goals()), set[str]()
    infos = [_NotingInfo(step.info, keys_read) for step in steps]
    achieved = np.array([step.achieved for step in steps])
    others = [achieved, np.roll(achieved, 1, axis=0), achieved[::-1]]
    goals = np.hstack([[step.desired for step in steps], np.stack(others, axis=1)])
    answers = {}
    for method in judge.methods:
        try:
            answers[method] = judge.singly(method, achieved, goals, infos)
        except Exception as error:
            raise _Unsuited(f"its {method} raised {error_and_place(error)}") from None
    for step, rewards in zip(steps, answers[REWARD], strict=True):
        if not np.isclose(rewards[:2], step.reward, rtol=1e-3, atol=1e-4).any():
            raise _Unsuited(
                f"a step paid {step.reward:g}, for which its {REWARD} gives {rewards[1]:g}; that "
                "method must give the whole reward, from its three arguments alone"
            )
    shortfalls = answers[REWARD][:, 2:3] - answers[REWARD]
    if not shortfalls.any():
        raise _Unsuited(f"its {REWARD} gives the same for every goal")
    may_batch = not keys_read and is_array(env.observation_space[DESIRED])
    return Goals(
        vectorised=frozenset(
            method
            for method, singly in answers.items()
            if may_batch and _is_vectorised(judge, method, achieved, goals, singly)
        ),
        info=tuple(_info_key(key, steps) for key in sorted(keys_read)),
        is_sparse=bool((np.isclose(shortfalls, shortfalls.max()) | (shortfalls == 0)).all()),
    )


def _is_vectorised(
    judge: Judge, method: str, achieved: np.ndarray, goals: np.ndarray, singly: np.ndarray
) -> bool:
    with contextlib.suppress(Exception):
        return np.allclose(judge.at_once(method, achieved, goals), singly)
    return False


def _info_key(key: str, steps: Sequence[_Step]) -> InfoKey:
    values = [step.info[key] for step in steps if key in step.info] or [0.0]
    with contextlib.suppress(ValueError):
        if (array := np.array(values)).dtype.kind in "biuf":
            return InfoKey(key, array.shape[1:], array.dtype.name)
    raise _Unsuited(
        f"it judges a goal by info['{key}'], which is {short_repr(values[0])}; only numbers, "
        "flags and arrays of one shape can be kept"
    )
