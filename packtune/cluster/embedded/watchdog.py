"""Notices when a process of the embedded Ray dies. Tune would wait for that node for ever."""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import psutil

from packtune.errors import SweepError

_VITAL = ("raylet", "gcs_server")
_POLL_SECONDS = 0.25
# Without its GCS, a call into Ray blocks in native code. This long is left for it to return.
_STUCK_SECONDS = 5.0


class RayDied(BaseException):
    """The embedded Ray has died. On a plain Exception, Tune would wait for its dead actors."""


class RayWatch:
    """Watches the embedded Ray's raylet and GCS. `cause` is set once one of them has died."""

    def __init__(self) -> None:
        self._others = set(psutil.Process().children())
        self._pids: dict[str, int] = {}
        self._further: dict[str, int] = {}
        self._is_shutting_down = False
        self.cause: str | None = None

    def find_processes(self) -> None:
        if len(self._pids) < len(_VITAL):
            for child in set(psutil.Process().children()) - self._others:
                with contextlib.suppress(psutil.Error):
                    if child.name() in _VITAL:
                        self._pids[child.name()] = child.pid

    def also_watch(self, name: str, pid: int) -> None:
        """Count the end of this child process as Ray's death too."""
        self._further[name] = pid

    def shutting_down(self) -> None:
        """Call this before Ray is shut down, so that the end of its processes is no fault."""
        self.poll()
        self._is_shutting_down = True

    def poll(self) -> None:
        for name, pid in (self._pids | self._further).items():
            if (how := _how_it_ended(pid)) and not (self.cause or self._is_shutting_down):
                self.cause = (
                    f"Ray's {name} {how}. Finished runs and checkpoints are intact: run the same "
                    "command again to resume."
                )

    def raise_if_dead(self) -> None:
        self.poll()
        if self.cause:
            raise RayDied


def _how_it_ended(pid: int) -> str | None:
    """How a child process ended, in words, or None while it lives. Ray is left to reap it."""
    try:
        if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            return None
        if sys.platform == "darwin":  # Its Python has no waitid.
            return "has ended"
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except (psutil.Error, ChildProcessError):
        return "has ended"
    if ended is None:
        return None  # Its other threads are still ending.
    if ended.si_code == os.CLD_EXITED:
        return f"ended with status {ended.si_status}"
    hint = ", as when the machine runs out of memory" if ended.si_status == signal.SIGKILL else ""
    return f"was killed by {signal.Signals(ended.si_status).name}{hint}"


@contextlib.contextmanager
def watching_ray(on_stuck: Callable[[str], None]) -> Iterator[RayWatch]:
    """Watch the Ray that is started in this block. An error that its death causes is a SweepError.

    If the block has not ended soon after the death, another thread calls `on_stuck` with the cause.
    """
    watch, left = RayWatch(), threading.Event()

    def keep_watch() -> None:
        while not watch.cause and not left.wait(_POLL_SECONDS):
            watch.find_processes()
            watch.poll()
        if watch.cause and not left.wait(_STUCK_SECONDS):
            on_stuck(watch.cause)

    threading.Thread(target=keep_watch, daemon=True).start()
    try:
        yield watch
    except (Exception, RayDied) as error:
        if watch.cause:
            raise SweepError(watch.cause) from error
        raise
    finally:
        left.set()
