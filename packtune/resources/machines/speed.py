"""Measures how fast a core of this machine is, in a few hundredths of a second."""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

_ROUNDS = 25
_CALLS_THERE, _PRODUCTS_THERE = 560e-6, 550e-6
# Small enough that the matrix library uses one thread.
_WEIGHTS, _INPUTS = np.ones((48, 64), np.float32), np.ones((64, 64), np.float32)


class Slowness(NamedTuple):
    """How many times as long as on the reference machine Python code and arithmetic take.

    That is the 2.6 GHz Intel Xeon of docs/internals/performance.md.
    """

    python: float = 1.0
    arithmetic: float = 1.0


@functools.cache
def slowness_here() -> Slowness:
    python, arithmetic = (
        _seconds(_small_calls) / _CALLS_THERE,
        _seconds(_products) / _PRODUCTS_THERE,
    )
    # On a Mac, numpy's products use a matrix unit that the C kernel does not.
    return Slowness(python, max(arithmetic, 1) if sys.platform == "darwin" else arithmetic)


def _seconds(work: Callable[[], None]) -> float:
    """The median CPU time of some rounds, which does not grow while others have the core."""
    times = []
    for _ in range(_ROUNDS):
        began = time.thread_time()
        work()
        times.append(time.thread_time() - began)
    return statistics.median(times)


def _small_calls() -> None:
    row = _WEIGHTS[0, :4]
    for step in range(100):
        np.clip(np.array([step, *row.tolist()]), 0, 1).sum()


def _products() -> None:
    for _ in range(150):
        _WEIGHTS @ _INPUTS
