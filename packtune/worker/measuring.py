"""Measures the time and GPU memory that a stack takes, so that `num_gpus: auto` can size it."""

import gc
import itertools
import statistics
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

from packtune.engines.base import start_trainer
from packtune.engines.trainer import IterationResult, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.resources.costs import (
    LOAD_LAG_SECONDS,
    LOAD_SECONDS,
    TIMED_ITERATIONS,
    Measurement,
    TrialCost,
)
from packtune.resources.jax_share import JAX_PART
from packtune.resources.machines.cards import card_load
from packtune.worker.jobs import TrialSpec

_READING_SECONDS = 0.05
# An iteration that takes this much longer than the usual one has compiled something.
_SLOW_FACTOR, _SLOW_SECONDS = 4, 0.2
# If such iterations keep coming, the load stays unknown.
_MOST_SLOW_ITERATIONS = 4


class Measuring:
    """The `Work` of a measuring trial: it times one run alone, and then the trial's whole stack.

    Each report but the last says whether the next step is `compiling`, so that the driver can leave
    that time out. The last has the `cost`.
    """

    def __init__(self, trial_spec: TrialSpec) -> None:
        self._steps, self._report = _steps(trial_spec), dict[str, Any]()

    @property
    def done(self) -> bool:
        return "cost" in self._report

    def advance(self, seconds: float) -> None:
        self._report = next(self._steps)

    def report(self) -> dict[str, Any]:
        return self._report

    def hand_over(self) -> None:
        """It has no runs to give up."""

    def close(self, save: bool) -> None:
        self._steps.close()


def _steps(trial_spec: TrialSpec) -> Generator[dict[str, Any], None, None]:
    runs = [job.run for job in trial_spec.jobs]
    runs = [replace(r, config=replace(r.config, params=r.params.for_measuring())) for r in runs]
    timed = []
    for stack in sorted({1, len(runs)}):
        yield {"compiling": True}
        with (
            closing(StallWatch(trial_spec.recovery.stall_seconds)) as watch,
            closing(start_trainer(runs[:stack], trial_spec.allocation, {}, watch)) as trainer,
        ):
            for _ in range(trainer.warm_up_iterations):
                trainer.iterate()
            yield {"compiling": False}
            timed.append(_timed(trainer, stack, reads_load=stack == len(runs)))
        del trainer
        gc.collect()  # Or its memory would count in the next stack's.
    yield {"cost": TrialCost.fit(timed[0][0], *timed[-1])}


def _timed(trainer: Trainer, stack: int, reads_load: bool) -> tuple[Measurement, float]:
    """Time a trainer's usual iteration. Also returns its card's load, or 0 if it has no card."""
    cards = [actor["card_uuid"] for actor in trainer.actors() if actor["card"]]
    card = cards[0] if cards and reads_load and card_load(cards[0]) is not None else None
    if trainer.works_ahead:
        trainer.iterate()  # The card has done this one while the trial reported.
    ends, steps = [time.perf_counter()], 0
    with _load_readings(card) as readings:
        while True:
            for each in trainer.iterate().values():
                steps = max(steps, each.steps if isinstance(each, IterationResult) else 0)
            ends.append(time.perf_counter())
            if len(ends) <= TIMED_ITERATIONS:
                continue
            seconds, slow_ends = _usual_seconds(ends)
            sampled_from = max([ends[0], *slow_ends]) + LOAD_LAG_SECONDS
            is_hopeless = not card or len(slow_ends) > _MOST_SLOW_ITERATIONS
            if is_hopeless or ends[-1] >= sampled_from + LOAD_SECONDS:
                break
    loads = [load for at, load in readings if sampled_from <= at <= ends[-1]]
    # A card that has trained was not idle, whatever NVML says. An unknown load counts as full.
    load = statistics.mean(loads) if any(loads) else float(bool(cards))
    return Measurement(stack, seconds, _peak_memory(trainer), steps), load


def _usual_seconds(ends: Sequence[float]) -> tuple[float, list[float]]:
    """The time of the usual iteration, and when each of the far slower ones ended."""
    taken = {end: end - began for began, end in itertools.pairwise(ends)}
    usual = statistics.median_low(taken.values())
    limit = _SLOW_FACTOR * usual + _SLOW_SECONDS
    return usual, [end for end, seconds in taken.items() if seconds > limit]


@contextmanager
def _load_readings(card: str | None) -> Iterator[list[tuple[float, float]]]:
    """Gathers a card's load during this block, each reading with its time."""
    readings: list[tuple[float, float]] = []
    finished = threading.Event()

    def read() -> None:
        while card and not finished.wait(_READING_SECONDS):
            if (load := card_load(card)) is not None:
                readings.append((time.perf_counter(), load))

    reader = threading.Thread(target=read, name="card load", daemon=True)
    with ExitStack() as end:
        if card:
            reader.start()
            end.callback(reader.join)
            end.callback(finished.set)
        yield readings


def _peak_memory(trainer: Trainer) -> int:
    """The memory that a learner's share must allow. With JAX, each library has its own part."""
    needs = []
    for actor in (each for each in trainer.actors() if each["role"] in ("main", "learner")):
        peak, of_jax = actor["peak_gpu_memory"] or 0, actor.get("peak_jax_memory")
        if of_jax is not None:
            peak = int(max(of_jax / JAX_PART, (peak - of_jax) / (1 - JAX_PART)))
        needs.append(peak)
    return max(needs)
