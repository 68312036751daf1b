"""The process that follows a sweep folder for one tracker, and sends what is new.

The first line on its standard input says what to send, as JSON; W&B would record arguments. It
prints `busy` after each run, and `ok` or `error` after each pass. A second line asks for a last
pass.
"""

import json
import os
import select
import sys
import time
from collections.abc import Callable
from typing import Any, TextIO

from packtune.errors import SweepError, describe_error
from packtune.interop.trackers.base import Tracker
from packtune.interop.trackers.mlflow_runs import MlflowTracker
from packtune.interop.trackers.wandb_runs import WandbTracker
from packtune.search_spaces.configs import digest
from packtune.secret_values import Mask
from packtune.store.folder import Folder
from packtune.store.following import RecordFollower
from packtune.store.runs.records import RunRecord

TRACKERS: dict[str, type[Tracker]] = {"wandb": WandbTracker, "mlflow": MlflowTracker}
_PASS_SECONDS, _RETRY_SECONDS = 3.0, 20.0


class Sender:
    """Sends a folder's runs to one tracker. It connects only once it has something to send.

    trackers/KIND.json notes, by run key, the `steps` that were sent, a hash of where they went `to`
    and, once the run is closed there, how it had `ended`.
    """

    def __init__(self, kind: str, folder: Folder, name: str, heartbeat: Callable[[], None]) -> None:
        self._kind, self._folder, self._heartbeat = kind, folder, heartbeat
        self._name = folder.mask.data(name)
        self._destination = digest(TRACKERS[kind].destination(self._name))
        self._follower = RecordFollower(folder)
        self._tracker: Tracker | None = None
        self._note = f"trackers/{kind}.json"
        self._sent = self._read_note()

    def _read_note(self) -> dict[str, dict[str, Any]]:
        """What has gone to this destination. Losing it is harmless: a tracker knows its runs."""
        here = self._destination
        try:
            note = json.loads(self._folder.storage.read(self._note) or "{}")
            # An older note has no destination, and no steps for a run that was not sent.
            sent = {key: {"to": here} | each for key, each in note.items() if "steps" in each}
        except (ValueError, TypeError, AttributeError):
            return {}
        return {key: each for key, each in sent.items() if each["to"] == here}

    def send_new(self, is_last: bool) -> None:
        """Send what has changed since the last call. The last call also closes unfinished runs."""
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
                self._folder.storage.write(self._note, json.dumps(self._sent).encode(), flush=False)

    def _send(self, record: RunRecord, ends: bool) -> None:
        sent = self._sent.get(record.key, {})
        evaluations = [digest(record.evaluations)] if record.evaluations else []
        ending = [record.status, record.iterations, *evaluations]
        if sent.get("ended") == ending:
            return
        tracker = self._tracker or TRACKERS[self._kind](self._name, str(self._folder.sweep_id))
        self._tracker = tracker
        if ends or tracker.has_room_for(record):
            tracker.send(record, sent.get("steps", -1))
            steps = max(record.steps, sent.get("steps", 0))
            self._sent[record.key] = {"steps": steps, "to": self._destination}
        if ends:
            tracker.end(record)
            self._sent[record.key] = self._sent[record.key] | {"ended": ending}


def main(driver: TextIO) -> None:
    kind, location, name, typed, variables = json.loads(sys.stdin.readline())
    folder = Folder(location)
    folder.mask = Mask(tuple(typed), tuple(variables))
    sender = Sender(kind, folder, name, lambda: print("busy", file=driver, flush=True))
    is_last = False
    while True:
        began = time.monotonic()
        try:
            sender.send_new(is_last)
            outcome, pause = "ok", min(max(_PASS_SECONDS, 4 * (time.monotonic() - began)), 60)
        except Exception as error:
            cause = describe_error(error).removeprefix(f"{SweepError.__name__}: ")
            outcome, pause = f"error {folder.mask.text(cause)}", _RETRY_SECONDS
        print(outcome, file=driver, flush=True)
        if is_last:
            return
        if select.select([sys.stdin], [], [], pause)[0]:
            if not sys.stdin.readline():
                return  # The driver has been killed, and the next one goes on from here.
            is_last = True


if __name__ == "__main__":
    # What the libraries print goes to the sweep's log.
    to_driver = os.fdopen(os.dup(1), "w", encoding="utf-8", errors="backslashreplace")
    os.dup2(2, 1)
    main(to_driver)
