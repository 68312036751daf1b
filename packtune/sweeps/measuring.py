"""The short trial from which `num_gpus: auto` learns what a shape costs."""

import contextlib
import threading
import time
from dataclasses import replace

from packtune.resources.cards import card_load
from packtune.resources.sizing import Cost, Sample
from packtune.search_spaces.configs import Run
from packtune.sweeps.engines.base import start_engine
from packtune.sweeps.jobs import Order
from packtune.sweeps.stalls import StallWatch


def measure(order: Order) -> Cost:
    """Time one run, then the order's whole stack."""
    samples = [_sample(order, stack) for stack in sorted({1, len(order.jobs)})]
    return Cost.fit(samples[0][0], *samples[-1])


def _shortened(run: Run) -> Run:
    """With PPG's auxiliary phase after every batch, at its usual cost for a batch."""
    if "n_pi" not in run.config.params:
        return run
    params = run.config.params | {"skips": 0, "n_pi": 1, "num_retunes": None}
    return replace(run, config=replace(run.config, params=params))


def _sample(order: Order, stack: int) -> tuple[Sample, float]:
    """The last iteration counts: one pays for start-up, and one records any CUDA graphs.

    -> (sample, card load)."""
    runs = [_shortened(job.run) for job in order.jobs[:stack]]
    loads, finished = [], threading.Event()
    with contextlib.ExitStack() as cleanup:
        watch = cleanup.enter_context(contextlib.closing(StallWatch(order.recovery.stall_seconds)))
        engine = cleanup.enter_context(
            contextlib.closing(start_engine(runs, order.site, {}, watch))
        )
        for _ in range(1 + runs[0].config.params.get("cuda_graphs", False)):
            engine.iterate()
        cards = [actor["gpu_ids"][0] for actor in engine.actors() if actor["card"]]

        def read_load() -> None:
            while cards and not finished.wait(0.05):
                loads.append(card_load(str(cards[0])) or 0.0)

        threading.Thread(target=read_load, daemon=True).start()
        cleanup.callback(finished.set)
        began = time.perf_counter()
        engine.iterate()
        seconds = time.perf_counter() - began
        learners = [actor for actor in engine.actors() if actor["role"] in ("main", "learner")]
        peak = max(actor["peak_gpu_memory"] or 0 for actor in learners)
    return Sample(stack, seconds, peak), sum(loads) / max(len(loads), 1)
