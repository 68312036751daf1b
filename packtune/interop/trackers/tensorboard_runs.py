"""Writes TensorBoard events for stored runs that lack them. A training run writes its own."""

import contextlib
from collections.abc import Mapping

from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import events_folder
from packtune.store.folder import Folder
from packtune.store.runs.events import EVALUATION_SUFFIX, evaluation_rows, write_events
from packtune.store.runs.records import RunRecord

_EVENTS = "tensorboard"
_BEHIND = "trackers/tensorboard.behind"
"""An empty marker file: a launch ran without TensorBoard, so the existing events are stale."""


def catch_up(spec: Spec, folder: Folder, records: Mapping[str, RunRecord]) -> None:
    """Write the missing events, before a launch trains. `records` need no history."""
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
