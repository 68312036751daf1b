"""Asks CUDA's driver how it numbers this machine's cards.

A process that has started CUDA can neither fork nor choose its cards any more, so this file runs
as a script in a process of its own. It creates no context on a card.
"""

import ctypes
import os
import subprocess
import sys
import uuid
from functools import cache

_ANSWER_SECONDS = 30


@cache
def uuids_by_number() -> tuple[str, ...]:
    """The cards that the numbers in CUDA_VISIBLE_DEVICES stand for; none if CUDA does not say."""
    unhidden = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
    try:
        answer = subprocess.check_output(
            [sys.executable, "-I", "-S", __file__],
            env=unhidden,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_ANSWER_SECONDS,
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    return tuple(answer.split())


def _print_uuids() -> None:
    """Each call of the driver returns 0, or the code of its error."""
    cuda, count, device = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        sys.exit(1)
    for number in range(count.value):
        raw = ctypes.create_string_buffer(16)
        if cuda.cuDeviceGet(ctypes.byref(device), number) or cuda.cuDeviceGetUuid(raw, device):
            sys.exit(1)
        print(f"GPU-{uuid.UUID(bytes=raw.raw)}")


if __name__ == "__main__":
    _print_uuids()
