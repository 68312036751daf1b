"""What an embedded Ray needs before it starts: a scratch folder, its cleaner and the fork server.

The fork server's imports are the longest part of a sweep's start. So a command lays this groundwork
before it imports anything else, and this module imports nothing slow.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping

from packtune.child_processes import end_child, hash_seed_variables, start_module
from packtune.process_state import in_slurm_job

PRIVATE = {
    # Despite its name, this makes a node's address 127.0.0.1 on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder and build a fresh environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_WORKER_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "VECLIB_MAXIMUM_THREADS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # No dashboard reads these, and gathering them takes time from the trials.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}
# On macOS, a process that has loaded the system's libraries cannot safely fork.
CAN_FORK = sys.platform == "linux"
# Gymnasium, threadpoolctl, Ray and JAX set these as they are imported.
_SET_BY_LIBRARIES = {"PYGAME_HIDE_SUPPORT_PROMPT", "KMP_DUPLICATE_LIB_OK", "RAY_CLIENT_MODE"}
_SET_BY_LIBRARIES |= {"TPU_SKIP_MDS_QUERY", "TF_CPP_MIN_LOG_LEVEL"}
_TOKEN = os.urandom(32).hex()


def ray_variables() -> dict[str, str]:
    """The variables that the embedded Ray's processes get, beside this process's."""
    # A fork is made in a moment, so none need wait for work.
    on_demand = {"RAY_prestart_worker_first_driver": "0"} if CAN_FORK else {}
    return PRIVATE | _WORKER_VARIABLES | on_demand | hash_seed_variables() | _of_a_slurm_job()


def _of_a_slurm_job() -> dict[str, str]:
    """Its nodes are shared, so it always asks for a token, and ignores the node's free memory."""
    token = os.environ.get("RAY_AUTH_TOKEN") or _TOKEN
    variables = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": token}
    return variables | {"RAY_memory_monitor_refresh_ms": "0"} if in_slurm_job() else {}


def own_import_path() -> list[str]:
    """The folders of this process's import path that a new Python would not search."""
    pythons = sys.prefix, sys.base_prefix
    return [os.path.abspath(path) for path in sys.path if not path.startswith(pythons)]


class ForkServer:
    """The driver's handle on `fork_server.py`. A client may connect to `address` at once."""

    def __init__(self, scratch: str, variables: Mapping[str, str]) -> None:
        self.address = os.path.join(scratch, "forks")
        self._variables = self._relevant(variables)
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(self.address)
            listener.listen(socket.SOMAXCONN)
            self._process = start_module(
                f"{__package__}.fork_server",
                *(listener.fileno(), scratch, *own_import_path()),
                variables=variables,
                pass_fds=[listener.fileno()],
                # Linux may share the cores by session, and Ray's workers must yield to the driver.
                process_group=0,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )

    @staticmethod
    def _relevant(variables: Mapping[str, str]) -> dict[str, str]:
        every = {**os.environ, **variables}
        return {name: every[name] for name in every.keys() - _SET_BY_LIBRARIES}

    def suits(self, variables: Mapping[str, str]) -> bool:
        """Whether it imports under the variables that a new worker would now have."""
        return self._variables == self._relevant(variables)

    def serve(self, modules: Iterable[str]) -> None:
        """Have it import these too, and then fork. If it has died, each worker starts anew."""
        self._say(modules)

    def import_meanwhile(self, modules: Iterable[str]) -> None:
        """Have it import these now, and then wait for `serve`."""
        self._say(["+", *modules])

    def _say(self, words: Iterable[str]) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{' '.join(words)}\n".encode())

    def stop_forking(self) -> None:
        """Let each further worker start on its own. The forks so far live on."""
        with contextlib.suppress(FileNotFoundError):
            os.unlink(self.address)

    def close(self) -> None:
        """End it, and with it all its forks."""
        self.stop_forking()
        with self._process:
            end_child(self._process)


class Groundwork:
    """A scratch folder that goes when this is closed or the driver is killed, and a fork server."""

    def __init__(self) -> None:
        # Ray's sockets live here, and a socket's path may have only about a hundred bytes.
        self.scratch = tempfile.mkdtemp(
            prefix="ray-", dir="/tmp" if len(tempfile.gettempdir()) > 22 else None
        )
        # Ray opens its folder to all users. Inside this one, nobody else can reach any socket.
        self.ray_folder = os.path.join(self.scratch, "r")
        self._cleaner = start_module(f"{__package__}.cleanup", self.scratch, stdin=subprocess.PIPE)
        self.forks: ForkServer | None = None

    def start_forks(self, variables: Mapping[str, str]) -> None:
        """Start the fork server, or replace it if the user's code has since set a variable."""
        if self.forks and not self.forks.suits(variables):
            self.forks.close()
            self.forks = None
        if CAN_FORK and not self.forks:
            self.forks = ForkServer(self.scratch, variables)

    def close(self) -> None:
        assert self._cleaner.stdin
        with self._cleaner:
            self._cleaner.stdin.close()
            if self.forks:
                self.forks.close()


_laid_early: list[Groundwork] = []


@contextlib.contextmanager
def head_start(is_wanted: bool = True) -> Iterator[None]:
    """Lay the groundwork now, for an embedded Ray that this block may start."""
    if sys.platform != "linux" or not is_wanted or len(os.sched_getaffinity(0)) == 1:
        yield
        return
    with contextlib.closing(Groundwork()) as early:
        early.start_forks(ray_variables())
        _laid_early.append(early)
        try:
            yield
        finally:
            _laid_early.clear()


def early_fork_server() -> ForkServer | None:
    """That of `head_start`, until a Ray takes it."""
    return _laid_early[-1].forks if _laid_early else None


def groundwork() -> Groundwork:
    """The groundwork of `head_start`, or else new. The caller closes it."""
    return _laid_early.pop() if _laid_early else Groundwork()
