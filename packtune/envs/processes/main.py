"""The program that forks env processes. Each holds parts of runs' envs, and calls them as told.

A message is a list of calls, each as (part, method, arguments). The answer has a result or an
`EnvFailure` for each. Actions and steps lie in shared memory.
"""

import contextlib
import gc
import os
import pickle
import sys
import time
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from packtune.child_processes import end_with_parent, kill_group, module_command
from packtune.envs.failures import EnvFailure
from packtune.envs.processes.shared_arrays import IDLE, STATUS, Layout, mapped, step_arrays
from packtune.envs.stepping.hosts import InProcess, WatchedEnvs
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs, StepArrays
from packtune.envs.stepping.stalls import StallWatch
from packtune.process_state import in_slurm_job, outlive_sigterm

_ANEW = "--anew"


class _Parts:
    """The parts of runs' envs that this process holds. The trial calls these methods by name."""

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


def serve(connection: Connection, status: np.void) -> None:
    """Answer calls until the trial closes the connection."""
    end_with_parent()
    if in_slurm_job():
        outlive_sigterm()
    os.setsid()
    # For an env that draws from numpy's global generator, which a fork leaves the same in all.
    np.random.seed()
    sys.path[:], env, stall_seconds = connection.recv()
    parts = _Parts(InProcess(pickle.loads(env), StallWatch(stall_seconds)))
    connection.send([])
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            answers: list[Any] = []
            for part, method, arguments in connection.recv():
                status["since"], status["part"] = time.monotonic(), part
                try:
                    answers.append(getattr(parts, method)(part, *arguments))
                except EnvFailure as failure:
                    answers.append(failure)
            status["part"] = IDLE
            connection.send_bytes(pickle.dumps(answers))


def fork_and_wait(status_path: str, descriptors: list[int]) -> None:
    """Fork an env process for each connection. When one ends, kill all that it has started."""
    end_with_parent()
    if in_slurm_job():
        outlive_sigterm()  # A trial needs its envs to save them.
    (statuses,) = mapped(status_path, [((len(descriptors),), STATUS)])
    gc.freeze()  # The collector would copy every shared page.
    children = {}
    for index, (descriptor, status) in enumerate(zip(descriptors, statuses, strict=True)):
        # The only other thread is that of Arrow's allocator, which is made for forks.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            pid = os.fork()
        if not pid:
            for later in descriptors[index + 1 :]:
                os.close(later)
            if sys.platform != "linux":
                # On macOS, a fork crashes in the system's libraries that its parent has loaded.
                place = _ANEW, status_path, index, descriptor
                os.execv(sys.executable, module_command(__spec__.name, *place))
            return serve(Connection(descriptor), status)
        os.close(descriptor)
        status["pid"], children[pid] = pid, status
    while children:
        pid, how = os.wait()
        kill_group(pid)
        status = children.pop(pid)
        status["exit_code"], status["has_exited"] = os.waitstatus_to_exitcode(how), True
    return None


def serve_anew(status_path: str, index: int, descriptor: int) -> None:
    (statuses,) = mapped(status_path, [((index + 1,), STATUS)])
    serve(Connection(descriptor), statuses[index])


if __name__ == "__main__":
    if sys.argv[1] == _ANEW:
        serve_anew(sys.argv[2], *map(int, sys.argv[3:]))
    else:
        fork_and_wait(sys.argv[1], [int(each) for each in sys.argv[2:]])
