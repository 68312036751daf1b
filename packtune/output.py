"""Redirects what a sweep prints, and leaves alone what the program's other threads print."""

import contextlib
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_STREAMS = ("stdout", "stderr")
_Rule = tuple[Callable[[threading.Thread], bool], Any]

_changing = threading.Lock()
_owns_process = False
# Kept apart from the stand-ins, since a logging handler may hold on to an earlier one.
_rules: dict[str, list[_Rule]] = {name: [] for name in _STREAMS}


def own_process() -> None:
    """Say that nothing but packtune runs in this process, as under the command line."""
    global _owns_process
    _owns_process = True


def owns_process() -> bool:
    return _owns_process


def notebook_shell() -> Any:
    """IPython's shell if this process is a notebook's kernel, and else None."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    return shell if hasattr(shell, "kernel") else None


class _ByThread:
    """Replaces sys.stdout or sys.stderr, and sends each thread's writes to its own target."""

    def __init__(self, name: str, original: Any) -> None:
        self.original, self.rules = original, _rules[name]

    @property
    def target(self) -> Any:
        thread = threading.current_thread()
        return next((file for covers, file in self.rules[::-1] if covers(thread)), self.original)

    def write(self, text: str) -> Any:
        return self.target.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.target, name)


def current(name: str) -> Any:
    """Where this thread's 'stdout' or 'stderr' goes now, whatever is redirected later."""
    stream = getattr(sys, name)
    return stream.target if isinstance(stream, _ByThread) else stream


@contextlib.contextmanager
def redirected(name: str, file: Any, with_rays_threads: bool = False) -> Iterator[None]:
    """Send this thread's 'stdout' or 'stderr' to a file.

    `with_rays_threads` also redirects the threads in which Ray echoes its workers' output.
    """
    caller = threading.current_thread()

    def covers(thread: threading.Thread) -> bool:
        is_rays = with_rays_threads and thread.name.startswith("ray_")
        return thread is caller or is_rays or _owns_process

    with _changing:
        if not isinstance(stream := getattr(sys, name), _ByThread):
            setattr(sys, name, stream := _ByThread(name, stream))
        stream.rules.append(rule := (covers, file))
    try:
        yield
    finally:
        with _changing:
            stream.rules.remove(rule)
            if not stream.rules and getattr(sys, name) is stream:
                setattr(sys, name, stream.original)


@contextlib.contextmanager
def output_to(file: Any, with_rays_threads: bool = False) -> Iterator[TextIO]:
    """Send this thread's output to an open file. Yields what was its standard error.

    In a process that packtune owns, every thread's output goes there. There and in a notebook's
    main thread, so does that of native code.
    """
    is_cell = notebook_shell() and threading.current_thread() is threading.main_thread()
    with contextlib.ExitStack() as undo:
        screen = current("stderr")
        if _owns_process or is_cell:
            sys.stdout.flush()
            sys.stderr.flush()
            if screen is sys.__stderr__:
                copy = open(os.dup(2), "w", encoding="utf-8", errors="backslashreplace")  # noqa: SIM115
                screen = undo.enter_context(copy)
            for descriptor in (1, 2):
                saved = os.dup(descriptor)
                undo.callback(os.close, saved)
                undo.callback(os.dup2, saved, descriptor)
                os.dup2(file.fileno(), descriptor)
        for name in _STREAMS:
            undo.enter_context(redirected(name, file, with_rays_threads))
        _let_rays_logger_follow()
        yield screen


def _let_rays_logger_follow() -> None:
    """Make Ray's log obey redirections. Its handler keeps the stream that it found on import."""
    for handler in logging.getLogger("ray").handlers:
        stream = vars(handler).get("stream")
        if stream and handler.__module__.startswith("ray.") and not isinstance(stream, _ByThread):
            vars(handler)["stream"] = _ByThread("stderr", stream)
