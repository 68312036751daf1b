"""Reads what Slurm has granted on this node from its variables. Not every site enforces that."""

import os
from typing import NamedTuple

from packtune.hyperparameters.values import MIB


class SlurmLimits(NamedTuple):
    """None where Slurm sets no limit, as outside a job. `memory` is in bytes."""

    cpus: int | None = None
    memory: int | None = None
    gpus: int | None = None


def _number(name: str) -> int:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else 0


def slurm_limits() -> SlurmLimits:
    if not (cpus := _number("SLURM_CPUS_ON_NODE")):
        return SlurmLimits()
    gpus = _number("SLURM_GPUS_ON_NODE")
    mebibytes = (
        _number("SLURM_MEM_PER_NODE")
        or _number("SLURM_MEM_PER_CPU") * cpus
        or _number("SLURM_MEM_PER_GPU") * gpus
    )
    # Some sites hand out whole nodes, and do not count their GPUs. Older Slurms only list them.
    is_uncounted = cpus == os.cpu_count() or "CUDA_VISIBLE_DEVICES" in os.environ
    return SlurmLimits(cpus, mebibytes * MIB or None, gpus or (None if is_uncounted else 0))
