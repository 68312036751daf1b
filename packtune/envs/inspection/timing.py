"""Times an env under random play, for estimates of how long runs take."""

import contextlib
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from packtune.envs.inspection.random_play import Build, Player, time_limit
from packtune.envs.stepping.stalls import Stalled
from packtune.hyperparameters.env_facts import EnvFacts, EnvTiming
from packtune.user_code import trying_user_code

_SECONDS, _FEWEST_STEPS, _STRETCHES, _STALL_SECONDS = 0.1, 5, 5, 30
# The few steps of its examination have timed such an env well enough.
_SLOW_STEP = 0.1


def timing_from_play(build: Build, facts: EnvFacts) -> EnvTiming:
    """Play a new env for a moment. If that fails, the steps of its examination have to do.

    How far it gets depends on the clock, so nothing that it meets may become a fact of the env.
    """
    if facts.step_time.seconds < _SLOW_STEP and not (facts.mistake or facts.trouble):
        with (
            contextlib.suppress(Exception, SystemExit, Stalled),
            trying_user_code(),
            time_limit(_STALL_SECONDS),
            contextlib.closing(build()) as env,
        ):
            return _played(env, facts)
    return EnvTiming(*facts.step_time)


def _played(env: Any, facts: EnvFacts) -> EnvTiming:
    player, steps, resets = Player(env, facts), _Stopwatch(), _Stopwatch()
    limit, age = getattr(getattr(env, "spec", None), "max_episode_steps", None), 0
    ends: list[int] = []
    player.reset()
    player.step()  # A first step may pay for warming up.
    if player.is_done:
        player.reset()
    until = time.perf_counter() + _SECONDS
    while len(steps.computing) < _FEWEST_STEPS or time.perf_counter() < until:
        player.note(steps.time(env.step, player.action()))
        age += 1
        if player.ended[0]:
            ends, age = [*ends, age], 0
        if player.is_done and not facts.is_vector:
            player.note_reset(resets.time(env.reset))
    if not ends and not facts.is_vector:
        resets.time(env.reset)
    length = episode_steps(limit, ends, age)
    seconds, cpu_seconds = (a + b / length for a, b in zip(steps.mean, resets.mean, strict=True))
    return EnvTiming(seconds, cpu_seconds, length)


def episode_steps(limit: int | None, ends: list[int], unended: int) -> float:
    """Guess the length of a trained policy's episodes from the time limit and from random ones.

    Where random play ends early, a policy may learn to last, or to end sooner still.
    """
    if not ends:
        return limit or max(EnvTiming().episode_steps, unended)
    if len(ends) > 1 and min(ends) == max(ends):
        return ends[0]
    usual = statistics.fmean(ends)
    return (usual + limit) / 2 if limit else 2 * usual


class _Stopwatch:
    """Times calls in a way that other processes on the core hardly disturb."""

    def __init__(self) -> None:
        self.computing: list[float] = []
        self._waiting: list[float] = []

    def time(self, function: Callable[..., Any], *arguments: Any) -> Any:
        cpu, began = time.process_time(), time.perf_counter()
        result = function(*arguments)
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
        self.computing.append(min(cpu, seconds))
        self._waiting.append(max(seconds - cpu, 0))
        return result

    @property
    def mean(self) -> tuple[float, float]:
        """A call's seconds and CPU seconds. A rare wait is taken to be one for the core.

        It is the median of the means of some stretches, since one pause of Python's collector may
        last as long as all the calls.
        """
        stretches = np.array_split(self.computing or [0], min(len(self.computing), _STRETCHES) or 1)
        computing = float(np.median([each.mean() for each in stretches]))
        return computing + statistics.median_low(self._waiting or [0]), computing
