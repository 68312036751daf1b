"""Times a command, and follows the memory of all its processes."""

import contextlib
import itertools
import os
import platform
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass

import psutil

from packtune.provenance.versions import processor, versions

PACKTUNE = [sys.executable, "-m", "packtune"]
SIMULATED_GPU = {"PACKTUNE_GPU_PATH": "1", "TRITON_INTERPRET": "1"}
"""Variables under which a CPU runs a GPU's code."""


@dataclass(frozen=True)
class Timing:
    """`peak_memory` is the highest sum of proportional set sizes: shared pages count once."""

    seconds: float
    peak_memory: int
    output: str


def timed(command: list[str], env: dict[str, str] | None = None, tree: bool = True) -> Timing:
    """Without `tree`, the memory is that of the first process alone."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        began, peak = time.perf_counter(), 0
        process = psutil.Popen(command, stdout=output, stderr=errors, env=os.environ | (env or {}))
        while True:
            try:
                process.wait(timeout=1)
                break
            except (psutil.TimeoutExpired, subprocess.TimeoutExpired):
                peak = max(peak, _memory([process, *(process.children(True) if tree else [])]))
        seconds = time.perf_counter() - began
        output.seek(0)
        errors.seek(0)
        printed = output.read()
        # A sweep that is too short to learn has no winner, but all its runs have trained.
        if process.returncode and "; there is no winner" not in printed:
            sys.exit(f"{command} failed:\n{printed[-2000:]}\n{errors.read()[-4000:]}")
        return Timing(seconds, peak, printed)


def _memory(processes: list[psutil.Process]) -> int:
    total = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def machine() -> str:
    libraries = ", ".join(f"{name} {version}" for name, version in versions().items())
    return f"{psutil.cpu_count()} cores of {processor()}, {platform.system()}; {libraries}"


def print_table(header: list[str], rows: Iterable[list[str]]) -> None:
    for row in itertools.chain([header, ["---"] * len(header)], rows):
        print("| " + " | ".join(row) + " |", flush=True)
