"""Watches and cleans up after the learner thread of APPO and IMPALA, which RLlib leaves undone."""

import contextlib
import queue
import threading
from collections.abc import Iterable
from typing import Any


class WatchedEvent(threading.Event):
    """The event on which a learner's `update` waits for its thread.

    If the thread has died, `wait` raises its error rather than block for ever.
    """

    def __init__(self, thread: threading.Thread) -> None:
        super().__init__()
        self._thread = thread
        self.error: BaseException = RuntimeError("the learner thread has ended")

    def raise_if_dead(self) -> None:
        if not self._thread.is_alive():
            raise self.error

    def wait(self, timeout: float | None = None) -> bool:
        while not super().wait(0.2):
            self.raise_if_dead()
        return True


def drain_queues(queues: Iterable[Any]) -> None:
    """Drop waiting batches. The GPU loader threads never end, and would keep them on the card."""
    for waiting in queues:
        with contextlib.suppress(queue.Empty):
            for _ in range(waiting.qsize()):  # APPO's buffer blocks when it is empty.
                waiting.get_nowait()
