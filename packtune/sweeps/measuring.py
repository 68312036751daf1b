"""The short trial from which `num_gpus: auto` learns what a shape costs."""

import contextlib
import threading
import time

from packtune.resources.cards import card_load
from packtune.resources.sizing import Cost, Sample
from packtune.sweeps.engines.base import start_engine
from packtune.sweeps.jobs import Order
from packtune.sweeps.stalls import StallWatch


def measure(order: Order) -> Cost:
    """Time one run, then the order's whole stack."""
    samples = [_sample(order, stack) for stack in sorted({1, len(order.jobs)})]
    return Cost.fit(samples[0][0], *samples[-1])


def _sample(order: Order, stack: int) -> tuple[Sample, float]:
    """The second iteration counts: the first pays for start-up. -> (sample, card load)."""
    runs, loads, finished = [job.run for job in order.jobs[:stack]], [], threading.Event()
    with contextlib.ExitStack() as cleanup:
        watch = cleanup.enter_context(contextlib.closing(StallWatch(order.recovery.stall_seconds)))
        engine = cleanup.enter_context(
            contextlib.closing(start_engine(runs, order.site, {}, watch))
        )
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
