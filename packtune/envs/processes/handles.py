"""Starts env processes, talks to them and ends them. main.py is the other side."""

import contextlib
import multiprocessing
import os
import pickle
import select
import signal
import subprocess
import sys
import time
from multiprocessing.connection import Connection
from typing import Any

import numpy as np

from packtune.child_processes import end_child, hash_seed_variables, start_module
from packtune.envs.processes.shared_arrays import IDLE, STATUS, mapped, shared_file
from packtune.envs.stepping.stalls import AwakeTimer, stall_reason, tick_seconds
from packtune.jax_process import ON_CPU, ONE_CORE

EXIT_SECONDS = 5.0
_MAIN = "packtune.envs.processes.main"
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "VECLIB_MAXIMUM_THREADS": "1"}
_ENVIRONMENT |= {"RAY_ENABLE_AUTO_CONNECT": "0", "PYTHONUNBUFFERED": "1"}
_CHECK_MILLISECONDS = 250


class Ended(Exception):
    """An env process has died or been killed. `part` is the part that it was in, or IDLE."""

    def __init__(self, part: int, reason: str) -> None:
        self.part, self.reason = part, reason


class EnvProcess:
    """The trial's handle on one env process.

    A *part* is the piece of a run's envs that one process holds. `parts` has the run's key and the
    number of envs of each, by the part's number.
    """

    def __init__(
        self,
        server: "subprocess.Popen[bytes]",
        connection: Connection,
        status: np.void,
        stall_seconds: float,
    ) -> None:
        self._server, self._connection = server, connection
        self._status, self._stall_seconds = status, stall_seconds
        self.parts: dict[int, tuple[str, int]] = {}
        self.has_ended = False
        # The connection's own `poll` sets up a selector at each call.
        self._answered = select.poll()
        self._answered.register(connection, select.POLLIN)

    @property
    def load(self) -> int:
        return sum(count for _, count in self.parts.values())

    def send(self, message: Any) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out why.
            self._connection.send_bytes(pickle.dumps(message))

    def receive(self) -> list[Any]:
        """Wait for the answers to `send`. Raises `Ended` if the process dies, or hangs for good."""
        patience = self._stall_seconds + 2 * tick_seconds(self._stall_seconds) + 1
        timer = AwakeTimer(1)
        with contextlib.suppress(EOFError, OSError):
            while not self._answered.poll(_CHECK_MILLISECONDS):
                waited = self._call_seconds() and timer.since(float(self._status["since"]))
                if self._exit_code() is not None or waited > patience:
                    break
            else:
                return self._connection.recv()
        part, hung = int(self._status["part"]), self._call_seconds() > self._stall_seconds
        code = self.end(0 if hung else EXIT_SECONDS)
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        raise Ended(part, stall_reason(self._stall_seconds) if hung else f"its env process {how}")

    def _call_seconds(self) -> float:
        return 0 if self._status["part"] == IDLE else time.monotonic() - self._status["since"]

    def _exit_code(self) -> int | None:
        """None while it runs. It dies with the fork server, whose exit code then stands in."""
        servers = self._server.poll()
        return int(self._status["exit_code"]) if self._status["has_exited"] else servers

    def _wait(self, seconds: float) -> int | None:
        until = time.monotonic() + seconds
        while (code := self._exit_code()) is None and time.monotonic() < until:
            time.sleep(0.002)
        return code

    def hang_up(self) -> None:
        self._connection.close()

    def end(self, seconds: float) -> int:
        """Give the process this long to exit, and then kill it. Returns its exit code."""
        self.hang_up()
        self.has_ended = True
        if self._wait(seconds) is None and (pid := int(self._status["pid"])):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        code = self._wait(EXIT_SECONDS)
        return -signal.SIGKILL if code is None else code


class ForkServer:
    """A process that imports packtune once, and then forks `count` env processes.

    Starting each by itself would take most of a second. The user's code is imported only after the
    fork, so the processes share none of its threads or connections.
    """

    def __init__(self, env: bytes, count: int, stall_seconds: float) -> None:
        layout = [((count,), STATUS)]
        ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
        descriptors = [each.fileno() for each in theirs]
        with shared_file(layout) as path:
            (statuses,) = mapped(path, layout)
            statuses["part"] = IDLE
            self._child = start_module(
                _MAIN,
                path,
                *descriptors,
                # On a card, each process would take a CUDA context and a pool beside the share.
                variables=_ENVIRONMENT | ON_CPU | ONE_CORE | hash_seed_variables(),
                stdin=subprocess.DEVNULL,
                pass_fds=descriptors,
            )
            for connection in theirs:
                connection.close()
            self.processes = [
                EnvProcess(self._child, connection, status, stall_seconds)
                for connection, status in zip(ours, statuses, strict=True)
            ]
            try:
                for process in self.processes:
                    process.send((sys.path, env, stall_seconds))
                for process in self.processes:
                    process.receive()
            except BaseException:
                self.close()
                raise

    def close(self) -> None:
        for process in self.processes:
            process.hang_up()
        until = time.monotonic() + EXIT_SECONDS
        for process in self.processes:
            process.end(until - time.monotonic())
        end_child(self._child)
