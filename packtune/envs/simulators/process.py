"""Holds a simulator in a process of its own, since its process can hold no second one.

The driver examines a simulator there, and a trial evaluates there. Run as a program, this module is
that process: it builds one object, and calls its methods as it is told.
"""

import contextlib
import multiprocessing
import pickle
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection
from pkgutil import resolve_name
from typing import Any

import cloudpickle

from packtune.child_processes import (
    end_child,
    end_with_parent,
    hash_seed_variables,
    kill_group,
    start_module,
)
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, EnvMistake
from packtune.envs.stepping.stalls import stall_reason
from packtune.errors import BadInput, error_and_place
from packtune.search_spaces.configs import RunEnv

_VARIABLES = {"RAY_ENABLE_AUTO_CONNECT": "0", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
_EXIT_SECONDS, _LAST_WORDS = 10.0, 400


class SimulatorProcess:
    """Builds `maker(env, *arguments)` in a new process. `maker` is named as 'module:Class'.

    A call raises BadInput if that did, and else EnvFailure for any error, hang or crash.
    """

    def __init__(self, maker: str, env: RunEnv, stall_seconds: float, *arguments: Any) -> None:
        self._stall_seconds, self._mask = stall_seconds, mask_of(env)
        self._connection, theirs = multiprocessing.Pipe()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._child = start_module(
                __spec__.name,
                theirs.fileno(),
                variables=_VARIABLES | hash_seed_variables(),
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
            )
        try:
            self._ask((sys.path, maker), None)  # Our own imports are no stall of the env.
            self.call("", env, *arguments)
        except BaseException:
            self._end()
            raise

    def call(self, method: str, *arguments: Any) -> Any:
        return self._ask((method, arguments), self._stall_seconds)

    def _ask(self, message: Any, seconds: float | None) -> Any:
        try:
            self._is_idle = False
            self._connection.send_bytes(cloudpickle.dumps(message))
            if not self._connection.poll(seconds):
                end_child(self._child)
                raise EnvFailure(stall_reason(self._stall_seconds))
            answer, self._is_idle = pickle.loads(self._connection.recv_bytes()), True
        except (EOFError, OSError):
            answer = EnvFailure(self._last_words())
        if isinstance(answer, EnvFailure):
            raise EnvFailure(self._mask.text(str(answer)))
        if isinstance(answer, BadInput):
            raise answer
        return answer

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._child.wait(_EXIT_SECONDS)
            kill_group(self._child.pid)  # Whatever it has started.
        self._output.seek(0)
        said = " ".join(self._mask.text(self._output.read().decode(errors="replace")).split())
        ended = f"the simulator's process exited with {self._child.returncode}"
        return f"{ended}; it last wrote: {said[-_LAST_WORDS:]}" if said else ended

    def close(self) -> None:
        with contextlib.suppress(EnvFailure, BadInput):
            if self._is_idle:
                self._ask(("close", ()), _EXIT_SECONDS)
        self._end()

    def _end(self) -> None:
        end_child(self._child)
        self._connection.close()
        self._output.close()


def _serve(connection: Connection) -> None:
    end_with_parent()
    sys.path[:], name = connection.recv()
    held = resolve_name(name)
    connection.send(None)
    with contextlib.suppress(EOFError):
        while message := connection.recv_bytes():
            answer: Any = None
            try:
                method, arguments = pickle.loads(message)
                if method:
                    answer = getattr(held, method)(*arguments)
                else:
                    held = held(*arguments)
            except BadInput as error:
                answer = error
            except EnvMistake as mistake:
                answer = EnvFailure(str(mistake))
            except (Exception, SystemExit) as error:
                answer = EnvFailure(f"the env raised {error_and_place(error)}")
            connection.send_bytes(pickle.dumps(answer))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
