"""The environment variables that hold a trainer's process to its share of a node."""

import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from packtune import ray_compat
from packtune.child_processes import hash_seed_variables
from packtune.engines.trainer import Allocation
from packtune.resources.bundles import ONE
from packtune.resources.jax_share import (
    FRACTION,
    OVERRULED,
    PREALLOCATE,
    card_fraction,
    users_variables,
)
from packtune.resources.machines.cards import visible_cards

STARTUP = Path(__file__).parent / "startup"
_THREAD_COUNTS = ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "NUMBA")


def search_path() -> str:
    """The PATH for a trainer, in which `python` is the interpreter that runs packtune."""
    return os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", os.defpath)])


def trainer_variables(
    allocation: Allocation, cpus: float, seed: int, import_folders: Sequence[Path]
) -> dict[str, str]:
    """Build a trainer's environment: this process's, with its GPU, memory cap and threads set."""
    threads = str(max(math.floor(cpus), 1))
    variables = users_variables() | {f"{name}_NUM_THREADS": threads for name in _THREAD_COUNTS}
    variables |= {"TF_NUM_INTRAOP_THREADS": threads, "TF_NUM_INTEROP_THREADS": threads}
    variables["VECLIB_MAXIMUM_THREADS"] = threads  # Apple's Accelerate
    variables |= {"PATH": search_path(), "PYTHONUNBUFFERED": "1", "CUDA_VISIBLE_DEVICES": ""}
    variables |= hash_seed_variables(seed)
    folders = [*map(str, import_folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    if allocation.share:
        cards = visible_cards()
        # A logical GPU's number must not lead to a real card.
        if not (allocation.simulated and cards):
            variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, ray_compat.granted_gpu_ids()))
        if allocation.share < ONE:
            fraction = f"{card_fraction(allocation.share, cards):.4f}"
            variables = {name: each for name, each in variables.items() if name not in OVERRULED}
            variables |= {FRACTION: fraction, "PACKTUNE_GPU_FRACTION": fraction}
            variables.setdefault(PREALLOCATE, "false")  # Or it would leave torch nothing.
            folders.insert(0, str(STARTUP))
    return variables | {"PYTHONPATH": os.pathsep.join(dict.fromkeys(folders))}
