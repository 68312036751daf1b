"""Every random stream of a run, derived from its seed so that no two overlap."""

import contextlib
import random
import sys
from collections.abc import Iterator
from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    """The separate uses of randomness in a run.

    The numbers are part of every fingerprint: add streams, never renumber them.
    """

    WEIGHTS = 0
    ACTIONS = 1
    SHUFFLE = 2
    ENVS = 3
    EVALUATION = 4
    REPLAY = 5
    PROCESS = 6
    OTHER_ENVS = 7
    COUNTED = 8
    UPDATES = 9
    FINAL_EVALUATION = 10
    POOL = 11
    FIXED_OPPONENT = 12


def generator(seed: int, stream: Stream, *path: int) -> np.random.Generator:
    """The generator of one stream of a run. `path` tells apart its users, such as env runners."""
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), *path)))


def derived_seed(seed: int, stream: Stream, *path: int) -> int:
    """An integer seed from one stream of a run, for code that takes no generator.

    Gymnasium seeds the envs of a vector with this plus 0, 1, 2, ..., so neighbouring run seeds must
    land far apart. It stays below 2^31, the most that many simulators accept.
    """
    return int(generator(seed, stream, *path).integers(2**31 - 2**21))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of Python, numpy and torch, and put them back afterwards.

    torch's is its CPU's, and only if torch has been imported.
    """
    of_torch = getattr(sys.modules.get("torch"), "default_generator", None)
    before = random.getstate(), np.random.get_state(legacy=False), of_torch and of_torch.get_state()
    random.seed(seed)
    np.random.seed(seed % 2**32)
    if of_torch:
        of_torch.manual_seed(seed)
    try:
        yield
    finally:
        random.setstate(before[0])
        np.random.set_state(before[1])
        if of_torch:
            of_torch.set_state(before[2])
