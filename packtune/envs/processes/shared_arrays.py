"""Arrays in memory that a trial shares with its env processes."""

import contextlib
import math
import mmap
import os
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from packtune.envs.stepping.run_envs import EnvsWanted, StepArrays

Layout = Sequence[tuple[tuple[int, ...], np.dtype]]
"""The shape and dtype of each array."""
IDLE = -1
STATUS = np.dtype(
    [("part", "i8"), ("since", "f8"), ("pid", "i8"), ("exit_code", "i8"), ("has_exited", "i8")]
)
"""An env process's status, readable during a hang. `part` is the one being called, or IDLE."""
_CACHE_LINE = 64


def _offsets(layout: Layout) -> list[int]:
    sizes = (math.prod(shape) * dtype.itemsize for shape, dtype in layout)
    return np.cumsum([0, *(size + -size % _CACHE_LINE for size in sizes)]).tolist()


@contextlib.contextmanager
def shared_file(layout: Layout) -> Iterator[str]:
    """Make a file to map these arrays from. Leaving unlinks it, so a kill leaves none."""
    folder = "/dev/shm" if os.path.isdir("/dev/shm") else None
    with tempfile.NamedTemporaryFile(prefix="packtune-envs-", dir=folder) as file:
        # Written out, so that a full file system is an error here, and not a signal later.
        file.write(bytes(_offsets(layout)[-1]))
        file.flush()
        yield file.name


def mapped(path: str, layout: Layout) -> list[np.ndarray]:
    """The arrays in a `shared_file`, as views of its memory."""
    with open(path, "r+b") as file:
        memory = mmap.mmap(file.fileno(), 0)
    places = zip(layout, _offsets(layout), strict=False)
    return [np.ndarray(shape, dtype, memory, offset) for (shape, dtype), offset in places]


def step_arrays(arrays: Sequence[np.ndarray], wanted: EnvsWanted) -> StepArrays:
    observations, outcomes, *info = arrays
    return StepArrays(observations, outcomes, dict(zip(wanted.info, info, strict=True)))
