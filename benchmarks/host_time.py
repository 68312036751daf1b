"""The host's time in one iteration of 1,024 runs, on the GPU's code path and on the CPU's.

It needs no GPU. The reference sweep trains on the torch env, in a real trial that writes a real
folder. What a card would do is timed and taken off: the arithmetic inside each torch operation, and
the whole of each CUDA graph. The Python around every operation stays in, in place of its launch.
"""

import argparse
import contextlib
import ctypes
import functools
import math
import os
import statistics
import tempfile
import time
from unittest import mock

import torch
from contenders import REFERENCE
from timing import machine, print_table
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from packtune.engines.fused.backends.c.binding import CBackend, KernelDescent, KernelReductions
from packtune.engines.fused.device import capture
from packtune.engines.fused.reductions import Reductions
from packtune.engines.process_facts import GPU_PATH
from packtune.engines.trainer import Allocation
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.jobs import Job, TrialSpec
from packtune.worker.training import Training

ITERATIONS, TARGET = 7, 0.05


class Card(TorchDispatchMode):
    """Adds up the time of all that a GPU would take off the host."""

    seconds = 0.0

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and torch's guard would take longer than a launch does."""
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.is_view:
            return operation(*args, **kwargs or {})
        return self.run(operation, *args, **kwargs or {})

    @staticmethod
    def run(function, *arguments, **options):
        began = time.thread_time()
        try:
            return function(*arguments, **options)
        finally:
            Card.seconds += time.thread_time() - began


def keep_freed_memory() -> None:
    """As CUDA's allocator does. glibc would spend 200 ms an iteration on unmapping tensors."""
    trim_threshold, mmap_max = -1, -4
    for option, value in [(trim_threshold, 2**31 - 1), (mmap_max, 0)]:
        ctypes.CDLL(None).mallopt(option, value)


def record(function):
    """A replay leaves the recorded results, whose short episodes give the host the most to do."""
    return mock.Mock(), function()


def accumulate(*arguments, real=Reductions.accumulate, **options):
    """On a GPU this is one kernel."""
    with _disable_current_modes():
        return Card.run(real, *arguments, **options)


def first_step(descent, state, observations, table, order, numbers, real=KernelDescent.steps):
    """The update lies inside a graph, so a short one only saves this script's time."""
    return real(descent, state, observations, table, order[:, :1], numbers)


def host_seconds(training: Training, due: str = "") -> float:
    """Of one iteration on the training thread, in which the timer named `due` asks for a write."""
    for name in ("_record_timer", "_checkpoint_timer"):
        getattr(training, name)._due = 0 if name == due else math.inf
    Card.seconds, began = 0.0, time.thread_time()
    with Card():
        training.advance(1e-9)
    seconds = time.thread_time() - began - Card.seconds
    training._saver.wait()
    return seconds


def measure(runs: int, on_gpu_path: bool) -> list[float]:
    """The median iteration, and what a round of records and one of checkpoints add to it."""
    overrides = ["env=packtune/CartPole-v1", "cuda_graphs=true", "stop={iterations: 1000}"]
    prepared = prepare(REFERENCE, [*overrides, f"seeds={runs // 4}"])
    spec = prepared.spec
    with contextlib.ExitStack() as scope:
        for patch in [
            mock.patch.dict(os.environ, {GPU_PATH: str(int(on_gpu_path))}),
            mock.patch.object(CBackend, "suits", return_value=True),
            mock.patch.object(KernelDescent, "steps", first_step),
            mock.patch.object(capture, "record", record),
            mock.patch.object(KernelReductions, "accumulate", accumulate),
        ]:
            scope.enter_context(patch)
        out = scope.enter_context(tempfile.TemporaryDirectory())
        Folder(out).write_manifest(Manifest(spec.written(), "", runs, prepared.routing))
        jobs = tuple(Job(run, spec.stop) for run in prepared.runs)
        trial_spec = TrialSpec(jobs, Allocation(), out, spec.recovery, 2**30, tensorboard=True)
        training = Training(trial_spec, "trial")
        scope.callback(training.close, save=False)
        for _ in range(3):
            training.advance(1e-9)
        assert not training._trainer.notes, training._trainer.notes
        timed = functools.partial(host_seconds, training)
        plain = statistics.median(timed() for _ in range(ITERATIONS))
        return [plain, *(timed(due) - plain for due in ("_record_timer", "_checkpoint_timer"))]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1024)
    runs = parser.parse_args().runs
    torch.set_num_threads(1)
    keep_freed_memory()
    print(machine())
    times = {"the GPU's": measure(runs, True), "the CPU's": measure(runs, False)}
    print_table(
        ["code path", "ms an iteration", "ms a round of records", "ms a round of checkpoints"],
        [[name, *(f"{1000 * each:,.0f}" for each in row)] for name, row in times.items()],
    )
    ours, before = (row[0] for row in times.values())
    print(f"{before / ours:.1f} times less. The target at 1,024 runs is {1000 * TARGET:.0f} ms.")


if __name__ == "__main__":
    main()
