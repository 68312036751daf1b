"""Divides a time budget between the steps of a run, the configs tried, and held-out seeds."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.resources.machines.nodes import Node
from packtune.search_spaces.schema.sections import Checks
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.wall_clock import duration, estimate_wall_clock, overhead_seconds

# By algorithm, the steps in which `preset: fast` learns a small task, and the fewest in which it
# has a few updates. Images take this many times as many.
_STEPS = {"PPO": (100_000, 10_240), "DQN": (50_000, 5000), "SAC": (10_000, 3000)}
_STEPS["TD3"] = _STEPS["SAC"]
_FOR_FRAMES = 10
# Beyond this many observations, a task's steps are taken to grow with their square, up to so many
# times: PPO then has 400,000 for LunarLander, and the usual million for MuJoCo's walkers.
_SMALL_TASK, _LARGE_TASK = 4, 10
# How many runs a sweep should have, held-out ones included, and the fewest that tell anything.
# It goes below the midpoint of the two only where its runs would be too short for a small task.
_RUNS, _FEWEST_RUNS, _FEWEST_SEARCHED = 18, 11, 5
# The same for each core, since a search must see some results before it can use them.
_WAVES, _FEWEST_WAVES = 5, 3
_RUNS_FOR_A_FINALIST, _MOST_FINALISTS = 40, 3
_HELD_OUT, _MOST_HELD_OUT = 0.3, 20
_SMALLEST_BATCH = 4
# The part of the time, and the most seconds, in which the env is timed.
_FOR_TIMING, _LONGEST_TIMING = 0.015, 5.0


class Sizes(NamedTuple):
    """A run's `steps`, how many such `runs` there is time for, and what they are used for.

    `doubt` says why the steps may be too few.
    """

    steps: int
    runs: int
    finalists: int
    confirm_seeds: int
    doubt: str | None


def batch_for(cores: float) -> int:
    """The size of a round with which no core waits."""
    return min(max(_SMALLEST_BATCH, math.ceil(cores)), 1000)


def sizes_for(
    typical: PreparedSweep, nodes: Sequence[Node], seconds: float, steps: int | None, checks: Checks
) -> Sizes:
    """`typical` is a sweep of typical runs. `steps` and `checks` are the user's.

    It aims at `_RUNS` runs in which the task is learnt. Time that is left over, or lacking, changes
    their length and their number in equal parts: runs that end too soon rank by who starts fastest.
    Raises BadInput if the time is too short for anything.
    """
    kind_of(typical.configs[0].env).time_at_its_best(min(_FOR_TIMING * seconds, _LONGEST_TIMING))
    clock, facts = _Clock(typical, nodes, 1 + checks.reruns), typical.configs[0].env.facts
    usual, fewest = (
        each * _scale(facts) for each in _STEPS[typical.spec.base_of(typical.spec.algorithm)]
    )
    wanted = usual * min(max(facts.observation_size / _SMALL_TASK, 1) ** 2, _LARGE_TASK)
    wanted = usual if facts.has_frames else wanted
    runs, least = max(_RUNS, _WAVES * clock.slots), max(_FEWEST_RUNS, _FEWEST_WAVES * clock.slots)
    if checks.confirm_seeds:
        finalists = checks.finalists if "finalists" in checks.model_fields_set else 1
        least = max(least, (finalists + 1) * checks.confirm_seeds + _FEWEST_SEARCHED)
        runs = max(runs, least + _RUNS - _FEWEST_RUNS)
    if (needed := clock.seconds(least, steps or fewest)) > seconds:
        raise BadInput(
            f"--seconds {seconds:g} is too short to learn anything: {least} runs of "
            f"{steps or fewest:,} steps would take about {duration(needed)} here",
            *([] if steps else [f"For runs of {usual:,} steps, {clock.advice(runs, usual)}."]),
        )
    doubt = None
    if not steps:
        steps = _rounded(math.sqrt(clock.steps_within(seconds, runs) * wanted))
        steps = min(steps, clock.steps_within(seconds, (runs + least) // 2))
        if steps < usual / 2:
            steps = max(min(clock.steps_within(seconds, least), usual // 2), fewest)
        if steps < usual / 2:
            doubt = (
                f"there is time for only {steps:,} steps a run, in which many tasks are not learnt;"
                f" for {usual:,}, {clock.advice(runs, usual)}"
            )
    runs = clock.runs_within(seconds, steps)
    for_a_finalist = max(_RUNS_FOR_A_FINALIST, 4 * checks.confirm_seeds)
    finalists = min(1 + runs // for_a_finalist, _MOST_FINALISTS)
    seeds = max(int(_HELD_OUT * runs / (finalists + 1)), 4 if runs >= _RUNS - 2 else 3)
    return Sizes(steps, runs, finalists, min(seeds, _MOST_HELD_OUT), doubt)


def _scale(facts: EnvFacts) -> int:
    return _FOR_FRAMES if facts.has_frames else 1


def _rounded(steps: float) -> int:
    return int(float(f"{steps:.2g}"))


class _Clock:
    """Estimates a sweep's seconds from its runs, their steps, and how often each is trained."""

    def __init__(self, typical: PreparedSweep, nodes: Sequence[Node], trainings: int) -> None:
        self._trainings = trainings
        self._typical, (self._planner, self._plan) = typical, typical.plan(nodes)
        self.slots = len(self._plan.placements)
        self._start = overhead_seconds(typical, self._planner, self._plan)

    def _of_a_run(self, steps: int) -> float:
        spec = self._typical.spec
        longer = replace(self._typical, spec=replace(spec, stop=spec.stop.extended_to(steps)))
        total = estimate_wall_clock(longer, self._planner, self._plan).seconds or math.inf
        return self._trainings * (total - self._start) / len(self._typical.runs)

    def seconds(self, runs: int, steps: int) -> float:
        return self._start + runs * self._of_a_run(steps)

    def runs_within(self, seconds: float, steps: int) -> int:
        return int((seconds - self._start) / self._of_a_run(steps))

    def steps_within(self, seconds: float, runs: int) -> int:
        """The most steps, to two digits, with which so many runs end in time."""
        options = [digits * 10**power for power in range(1, 10) for digits in range(10, 100)]
        fitting = bisect.bisect(options, seconds, key=lambda steps: self.seconds(runs, steps))
        return int(options[max(fitting - 1, 0)])

    def advice(self, runs: int, steps: int) -> str:
        return f"give it --seconds {_rounded(1.05 * self.seconds(runs, steps))}"
