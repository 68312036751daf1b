"""The process that follows a sweep folder for one tracker, and sends what is new.

Its arguments are the tracker, the folder and the sweep's name. It prints `busy` after each run,
and `ok` or `error` after each pass. A line on its standard input asks for a last pass.
"""

import os
import select
import sys
import time
from collections.abc import Callable
from typing import TextIO

from packtune.errors import describe_error
from packtune.interop.trackers.base import Tracker
from packtune.interop.trackers.mlflow_runs import MlflowTracker
from packtune.interop.trackers.progress import ending_of, read_sent, write_sent
from packtune.interop.trackers.wandb_runs import WandbTracker
from packtune.store.folder import Folder
from packtune.store.following import RecordFollower
from packtune.store.records import RunRecord

TRACKERS: dict[str, Callable[[str, str], Tracker]] = {
    "wandb": WandbTracker,
    "mlflow": MlflowTracker,
}
_PASS_SECONDS, _RETRY_SECONDS = 3.0, 20.0


class Sender:
    """Connects only once it has something to send."""

    def __init__(self, kind: str, folder: Folder, name: str, heartbeat: Callable[[], None]) -> None:
        self._kind, self._folder, self._name, self._heartbeat = kind, folder, name, heartbeat
        self._follower = RecordFollower(folder)
        self._tracker: Tracker | None = None
        self._sent = read_sent(kind, folder)

    def send_new(self, is_last: bool) -> None:
        """The last pass also closes the runs that have not ended."""
        before = dict(self._sent)
        try:
            for record in self._follower.changed():
                if not record.rerun and (record.iterations or record.status != "running"):
                    self._send(record, is_last or record.status != "running")
                self._heartbeat()
        except Exception:
            self._tracker = None  # A new one asks what has arrived.
            raise
        finally:
            if self._sent != before:
                write_sent(self._kind, self._folder, self._sent)

    def _send(self, record: RunRecord, ends: bool) -> None:
        sent = self._sent.get(record.key, {})
        if sent.get("ended") == ending_of(record):
            return
        tracker = self._tracker or TRACKERS[self._kind](self._name, str(self._folder.sweep_id))
        self._tracker = tracker
        if ends or tracker.has_room_for(record):
            tracker.send(record, sent.get("steps", -1))
            self._sent[record.key] = {"steps": max(record.steps, sent.get("steps", 0))}
        if ends:
            tracker.end(record)
            self._sent[record.key] = self._sent[record.key] | {"ended": ending_of(record)}


def main(kind: str, location: str, name: str, driver: TextIO) -> None:
    sender = Sender(kind, Folder(location), name, lambda: print("busy", file=driver, flush=True))
    is_last = False
    while True:
        began = time.monotonic()
        try:
            sender.send_new(is_last)
            outcome, pause = "ok", min(max(_PASS_SECONDS, 4 * (time.monotonic() - began)), 60)
        except Exception as error:
            outcome, pause = f"error {describe_error(error)}", _RETRY_SECONDS
        print(outcome, file=driver, flush=True)
        if is_last:
            return
        if select.select([sys.stdin], [], [], pause)[0]:
            if not sys.stdin.readline():
                return  # The driver has been killed, and the next one goes on from here.
            is_last = True


if __name__ == "__main__":
    # What the libraries print goes to the sweep's log.
    to_driver = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    main(sys.argv[1], sys.argv[2], sys.argv[3], to_driver)
