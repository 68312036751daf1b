"""Measures the time and GPU memory that a stack takes, so that `num_gpus: auto` can size it."""

import threading
import time
from contextlib import ExitStack, closing
from dataclasses import replace

from packtune.engines.base import start_trainer
from packtune.engines.trainer import IterationResult
from packtune.envs.stepping.stalls import StallWatch
from packtune.resources.costs import Measurement, TrialCost
from packtune.resources.machines.cards import card_load
from packtune.worker.jobs import TrialSpec


def measure(trial_spec: TrialSpec) -> TrialCost:
    """Time one run alone and then the trial's whole stack, and fit a cost to the two."""
    samples = [_time_stack(trial_spec, stack) for stack in sorted({1, len(trial_spec.jobs)})]
    return TrialCost.fit(samples[0][0], *samples[-1])


def _time_stack(trial_spec: TrialSpec, stack: int) -> tuple[Measurement, float]:
    """Time one iteration of a stack after its warm-up. Also returns the card's load meanwhile."""
    runs = [job.run for job in trial_spec.jobs[:stack]]
    runs = [replace(r, config=replace(r.config, params=r.params.for_measuring())) for r in runs]
    loads, finished = [], threading.Event()
    with (
        closing(StallWatch(trial_spec.recovery.stall_seconds)) as watch,
        closing(start_trainer(runs, trial_spec.allocation, {}, watch)) as trainer,
        ExitStack() as cleanup,
    ):
        for _ in range(trainer.warm_up_iterations):
            trainer.iterate()
        cards = [actor["card_uuid"] for actor in trainer.actors() if actor["card"]]

        def read_load() -> None:
            while cards and not finished.wait(0.05):
                if (load := card_load(cards[0])) is not None:
                    loads.append(load)

        threading.Thread(target=read_load, daemon=True).start()
        cleanup.callback(finished.set)
        began = time.perf_counter()
        results = trainer.iterate().values()
        seconds = time.perf_counter() - began
        steps = max(each.steps if isinstance(each, IterationResult) else 0 for each in results)
        learners = [actor for actor in trainer.actors() if actor["role"] in ("main", "learner")]
        peak = max(actor["peak_gpu_memory"] or 0 for actor in learners)
    return Measurement(stack, seconds, peak, steps), sum(loads) / max(len(loads), 1)
