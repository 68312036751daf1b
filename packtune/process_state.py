"""Process-wide state: the cache folder, and temporary changes to signal handlers and the like."""

import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from packtune.errors import SweepError

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "packtune")


def in_slurm_job() -> bool:
    return "SLURM_JOB_ID" in os.environ


@contextlib.contextmanager
def environment(settings: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore their earlier values on exit."""
    before = {name: os.environ.get(name) for name in settings}
    os.environ.update(settings)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def importing() -> Iterator[None]:
    """Speed up the import of large libraries by pausing garbage collection.

    What the imports allocate is then frozen, since it never needs to be collected. That lasts, so
    use this only in a process that packtune owns.
    """
    modules = len(sys.modules)
    with collection_paused():
        yield
        if len(sys.modules) > modules:
            gc.freeze()


@contextlib.contextmanager
def collection_paused() -> Iterator[None]:
    """Pause garbage collection. Unlike `importing`, this leaves no trace in a user's process."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Interruption:
    """Whether Ctrl-C or SIGTERM has asked a sweep to stop. `interruptible` gives one.

    The first signal only sets `requested`, so that the sweep stops where it safely can. A second
    one does not wait, and raises KeyboardInterrupt. Slurm's SIGTERM is never a second one, since it
    repeats that signal, and ends the job by SIGKILL.
    """

    def __init__(self) -> None:
        self.requested = self._is_immediate = False

    def raise_if_requested(self) -> None:
        if self.requested:
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def immediately(self) -> Iterator[None]:
        """Let the first signal raise at once in this block: for a wait with nothing to save."""
        self._is_immediate = True
        try:
            self.raise_if_requested()
            yield
        finally:
            self._is_immediate = False

    def __call__(self, number: int = signal.SIGINT, *_: Any) -> None:
        is_slurms = number == signal.SIGTERM and in_slurm_job()
        is_second, self.requested = self.requested and not is_slurms, True
        if is_second or self._is_immediate:
            raise KeyboardInterrupt


@contextlib.contextmanager
def interruptible() -> Iterator[Interruption]:
    """Catch Ctrl-C and SIGTERM in this block. A block within another shares its `Interruption`.

    Only the main thread can catch signals. In any other, nothing is ever requested.
    """
    if threading.current_thread() is not threading.main_thread():
        yield Interruption()
        return
    previous = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    outer = previous[signal.SIGINT]
    interruption = outer if isinstance(outer, Interruption) else Interruption()
    try:
        for number in previous:
            signal.signal(number, interruption)
        yield interruption
    except SweepError:
        # A scheduler's signal reaches Ray's processes too, and their end is then no fault.
        interruption.raise_if_requested()
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


_terminations: list[int] = []


def outlive_sigterm() -> None:
    """Only note SIGTERM from now on. Its children, forks too, still end on it."""
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    signal.signal(signal.SIGTERM, lambda number, _: _terminations.append(number))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def has_outlived_sigterm() -> bool:
    return bool(_terminations)
