"""Context managers that temporarily change process-wide state, such as output and signals."""

import contextlib
import gc
import os
import signal
import sys
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TextIO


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


@contextlib.contextmanager
def output_to(log: Path) -> Iterator[TextIO]:
    """Send all output, that of native code too, to a file. Yields what was standard error."""
    sys.stdout.flush()
    sys.stderr.flush()
    with contextlib.ExitStack() as undo:
        screen = sys.stderr
        if screen is sys.__stderr__:
            screen = undo.enter_context(open(os.dup(2), "w", errors="backslashreplace"))
        # A full disk must surface as the sweep's own error, not as the log's.
        file = log.open("a", buffering=1, errors="backslashreplace")
        undo.callback(_close_quietly, file)
        for descriptor in (1, 2):
            saved = os.dup(descriptor)
            undo.callback(os.close, saved)
            undo.callback(os.dup2, saved, descriptor)
            os.dup2(file.fileno(), descriptor)
        undo.enter_context(contextlib.redirect_stdout(file))
        undo.enter_context(contextlib.redirect_stderr(file))
        yield screen


def _close_quietly(file: TextIO) -> None:
    with contextlib.suppress(OSError):
        file.close()


class Interruption:
    """Catches Ctrl-C and SIGTERM, so that a sweep can stop cleanly.

    The first signal sets `requested`. A second one does not wait, and raises KeyboardInterrupt.
    """

    _SIGNALS = (signal.SIGINT, signal.SIGTERM)

    def __init__(self) -> None:
        self.requested = False
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "Interruption":
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.getsignal(number) for number in self._SIGNALS}
        self.listen()
        return self

    def listen(self) -> None:
        """Install the signal handlers. Call again once Ray has started: it installs its own."""
        for number in self._previous:
            signal.signal(number, self._handle)

    def _handle(self, *_: Any) -> None:
        if self.requested:
            raise KeyboardInterrupt
        self.requested = True

    def __exit__(self, *_: Any) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
