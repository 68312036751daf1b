"""The program of an env process: it holds parts of runs' envs, and calls them as it is told.

A message is a list of calls, each as (part, method, arguments). The answer has a result or an
`EnvFailure` for each. Actions and steps lie in shared memory.
"""

import contextlib
import ctypes
import pickle
import signal
import sys
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from packtune.envs.building import EnvBuilder
from packtune.envs.failures import EnvFailure
from packtune.envs.hosts import InProcess, WatchedEnvs
from packtune.envs.run_envs import EnvsWanted, SavedEnvs, StepArrays
from packtune.envs.shared_arrays import Layout, mapped
from packtune.envs.stalls import StallWatch

IDLE = -1
STATUS: Layout = [((2,), np.dtype(float))]
"""The part that is being called, or IDLE, and since when. It can be read during a hang."""
_PR_SET_PDEATHSIG = 1


def step_arrays(arrays: Sequence[np.ndarray], wanted: EnvsWanted) -> StepArrays:
    observations, outcomes, *info = arrays
    return StepArrays(observations, outcomes, dict(zip(wanted.info, info, strict=True)))


class _Parts:
    def __init__(self, host: InProcess) -> None:
        self._host = host
        self.held: dict[int, tuple[WatchedEnvs, np.ndarray, StepArrays]] = {}

    def open(
        self,
        part: int,
        wanted: EnvsWanted,
        saved: Sequence[SavedEnvs] | None,
        positions: range,
        path: str,
        layout: Layout,
    ) -> None:
        own = slice(positions.start, positions.stop)
        actions, *arrays = (each[own] for each in mapped(path, layout))
        envs = self._host.open("", wanted, saved, positions)
        self.held[part] = envs, actions, step_arrays(arrays, wanted)

    def reset(self, part: int, seed: int | None) -> None:
        envs, _, out = self.held[part]
        envs.reset(seed, out)

    def step(self, part: int) -> None:
        envs, actions, out = self.held[part]
        envs.step(actions, out)

    def save(self, part: int) -> Sequence[SavedEnvs] | None:
        return self.held[part][0].save()

    def close(self, part: int) -> None:
        if part in self.held:
            self.held.pop(part)[0].close()


def serve(connection: Connection) -> None:
    """Answer calls until the trial closes the connection."""
    if sys.platform == "linux":
        # An env that hangs would otherwise outlive a trial that is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    sys.path[:], env, stall_seconds, status_path = connection.recv()
    (status,) = mapped(status_path, STATUS)
    parts = _Parts(InProcess(EnvBuilder(pickle.loads(env)), StallWatch(stall_seconds)))
    connection.send([])
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            answers: list[Any] = []
            for part, method, arguments in connection.recv():
                status[1], status[0] = time.monotonic(), part
                try:
                    answers.append(getattr(parts, method)(part, *arguments))
                except EnvFailure as failure:
                    answers.append(failure)
            status[0] = IDLE
            connection.send_bytes(pickle.dumps(answers))


if __name__ == "__main__":
    serve(Connection(int(sys.argv[1])))
