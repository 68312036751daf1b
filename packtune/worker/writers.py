"""Where a trial's writes are carried out: at once, or in a thread while a GPU trains on."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any


class Writer:
    """Writes at once. On a CPU, a thread would only take the trial's own core."""

    def submit(self, write: Callable[..., None], *arguments: Any) -> None:
        write(*arguments)

    def wait(self) -> None:
        """Return once all that was submitted is written."""


class BackgroundWriter(Writer):
    """Writes in order, in a thread. After an error it writes no more, and the next call raises."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "packtune-writer")
        self._error: Exception | None = None

    def submit(self, write: Callable[..., None], *arguments: Any) -> None:
        self._raise_any_error()
        self._thread.submit(self._attempt, write, *arguments)

    def wait(self) -> None:
        self._thread.submit(lambda: None).result()
        self._raise_any_error()

    def _attempt(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._error is None:
                write(*arguments)
        except Exception as error:
            self._error = error

    def _raise_any_error(self) -> None:
        if self._error:
            raise self._error
