"""Starts a process for each of a spec's trackers, so that none can slow or fail the driver."""

import contextlib
import json
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from packtune.child_processes import end_child, start_module
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import events_folder
from packtune.store.folder import Folder
from packtune.store.log import Log
from packtune.store.runs.events import EVALUATION_SUFFIX, evaluation_rows, write_events
from packtune.store.runs.records import RunRecord

_MAIN = "packtune.interop.trackers.sending"
# How long the end of a launch waits for a tracker's next answer, and for one that has just failed.
PATIENCE_SECONDS, _AFTER_ERROR_SECONDS = 20.0, 1.0
_EVENTS = "tensorboard"
_BEHIND = "trackers/tensorboard.behind"
"""An empty marker file: a launch ran without TensorBoard, so the existing events are stale."""


class _SenderProcess:
    """The process that sends runs to one tracker. It exits once its standard input closes."""

    def __init__(self, kind: str, spec: Spec, folder: Folder, log: Log) -> None:
        pipe = subprocess.PIPE
        self._process = start_module(
            _MAIN, stdin=pipe, stdout=pipe, stderr=log.fileno(), encoding="utf-8"
        )
        mask = folder.mask
        self._tell(json.dumps([kind, folder.location, spec.name, mask.typed, mask.variables]))
        self._heard, self._is_idle, self._error = time.monotonic(), False, ""
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in self._process.stdout or ():
            word, _, cause = line.strip().partition(" ")
            self._heard, self._is_idle = time.monotonic(), word != "busy"
            self._error = cause if self._is_idle else self._error

    def _tell(self, line: str) -> None:
        with contextlib.suppress(OSError):
            print(line, file=self._process.stdin, flush=True)

    def ask_to_finish(self) -> None:
        if self._is_idle:
            self._heard = time.monotonic()
        self._tell("")
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def wait(self) -> str:
        """Wait as long as it makes progress. Returns why it has not sent everything, or ''."""
        while self._listener.is_alive():
            patience = _AFTER_ERROR_SECONDS if self._error else PATIENCE_SECONDS
            if time.monotonic() > self._heard + patience:
                return self._error or "it did not answer"
            self._listener.join(0.05)
        return self._error or ("its process ended; see ray.log" if self._process.wait() else "")

    def kill(self) -> None:
        end_child(self._process)


@contextlib.contextmanager
def sending_to_trackers(
    spec: Spec,
    folder: Folder,
    records: Mapping[str, RunRecord],
    log: Log,
    say: Callable[[str], None],
) -> Iterator[None]:
    """Send each tracker the stored `records` that it lacks, and all that changes in this block."""
    _catch_up_tensorboard(spec, folder, records)
    kinds = [kind for kind in dict.fromkeys(spec.loggers) if kind != "tensorboard"]
    with contextlib.ExitStack() as cleanup:
        senders = {}
        for kind in kinds:
            senders[kind] = _SenderProcess(kind, spec, folder, log)
            cleanup.callback(senders[kind].kill)
        try:
            yield
        finally:
            for sender in senders.values():
                sender.ask_to_finish()
            for kind, sender in senders.items():
                if cause := sender.wait():
                    say(f"warning: {kind} did not take all runs: {cause}; run again to send them")


def _catch_up_tensorboard(spec: Spec, folder: Folder, records: Mapping[str, RunRecord]) -> None:
    """Write the events that stored runs lack. A run that trains writes its own."""
    storage = folder.storage
    files = [f"{_EVENTS}/{name}".rpartition("/") for name in storage.files_under(_EVENTS)]
    if "tensorboard" not in spec.loggers:
        if files:
            storage.write(_BEHIND, b"")
        return
    logged = set() if storage.exists(_BEHIND) else {place for place, _, _ in files}
    evaluated = {place for place, _, name in files if name.endswith(EVALUATION_SUFFIX)}
    for key, record in records.items():
        place = events_folder(record.config_id, record.label)
        lacks_evaluation = any(evaluation_rows(record).values()) and place not in evaluated
        if record.iterations and not record.rerun and (place not in logged or lacks_evaluation):
            with contextlib.suppress(Damaged):
                if whole := folder.record(key):
                    storage.delete_folder(place)
                    write_events(storage, whole, 0)
    storage.delete(_BEHIND)
