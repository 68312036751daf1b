"""Turns an env call that never returns into an exception."""

import math
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType


class Stalled(BaseException):
    """Raised inside an env call that has lasted too long.

    It is not an Exception, so that an env's own retry loop cannot swallow it.
    """


def stall_reason(seconds: float) -> str:
    return f"the env did not answer for {seconds:g} s (recovery.stall_seconds)"


def tick_seconds(seconds: float) -> float:
    """How often a `StallWatch` with this limit checks the running call."""
    return min(seconds / 4, 5)


class AwakeTimer:
    """Times a wait without the time in which this process was suspended, as a scheduler may do.

    It must be read at least every `tick` seconds. Of a longer gap, only a little more counts.
    """

    def __init__(self, tick: float = 5) -> None:
        self._longest_gap, self._start = tick + 1, math.nan
        self._read = self._seconds = 0.0

    def since(self, start: float) -> float:
        """The seconds since this monotonic time. Another `start` begins another wait."""
        if start != self._start:
            self._start, self._read, self._seconds = start, start, 0.0
        now = time.monotonic()
        self._seconds, self._read = self._seconds + min(now - self._read, self._longest_gap), now
        return self._seconds


_open: set["StallWatch"] = set()


def _interrupt(number: int, frame: FrameType | None) -> None:
    """The signal handler of all watches. A process has several if it holds several env runners."""
    for watch in _open:
        watch.raise_if_overdue()


class StallWatch:
    """A watchdog that raises `Stalled` in the main thread when an env call lasts too long.

    It is a thread, so a watched call costs two assignments, where a timer would cost two system
    calls. Native code may ignore the interruption: then, after as long again, `before_exit` is
    called with the call's owner and the reason, and the process ends. In the driver, which
    may be the user's own program, `ends_process` is false: it lives on and gets its handler back.
    """

    def __init__(
        self,
        seconds: float,
        before_exit: Callable[[str, str], None] | None = None,
        ends_process: bool = True,
    ) -> None:
        self.seconds, self._before_exit, self._ends_process = seconds, before_exit, ends_process
        self._reason = stall_reason(seconds)
        self.call: tuple[str, float] | None = None
        self._overdue: tuple[str, float] | None = None
        self._closed = threading.Event()
        self._interrupts = threading.current_thread() is threading.main_thread()
        if self._interrupts:
            _open.add(self)
            self._handler_before = signal.signal(signal.SIGUSR2, _interrupt)
        threading.Thread(target=self._watch, daemon=True).start()

    def begin(self, owner: str) -> None:
        """Start timing a call made for the run with the key `owner`."""
        self.call = owner, time.monotonic()

    def end(self) -> None:
        self.call = None

    def close(self) -> None:
        self._closed.set()
        _open.discard(self)
        # After an interruption the handler stays, since the signal may still be on its way.
        if self._interrupts and not self._ends_process and not self._overdue:
            signal.signal(signal.SIGUSR2, self._handler_before or signal.SIG_DFL)

    def raise_if_overdue(self) -> None:
        if self.call is not None and self.call is self._overdue:
            raise Stalled(self._reason)

    def _watch(self) -> None:
        timer = AwakeTimer(tick := tick_seconds(self.seconds))
        while not self._closed.wait(tick):
            call = self.call
            if call is None or timer.since(call[1]) < self.seconds:
                continue
            if call is not self._overdue:
                self._overdue = call
                if self._interrupts:
                    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
            elif self._ends_process and timer.since(call[1]) > 2 * self.seconds + 1:
                print(self._reason, file=sys.stderr, flush=True)
                if self._before_exit:
                    self._before_exit(call[0], self._reason)
                os._exit(1)
