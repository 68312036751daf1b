"""Writes a run's history as TensorBoard event files, a whole file per stretch of iterations."""

import time

from packtune.store.events import scalars_record
from packtune.store.layout import events_folder
from packtune.store.records import RunRecord
from packtune.store.storage import Storage


def scalar_rows(record: RunRecord, first: int = 0) -> list[tuple[int, dict[str, float]]]:
    """A run's history for a logger: the step count and metrics of each iteration from `first`."""
    columns = {
        name: each for name, each in record.history.items() if name not in ("iteration", "steps")
    }
    return [
        (steps, {n: each[row] for n, each in columns.items() if isinstance(each[row], int | float)})
        for row, steps in enumerate(record.history.get("steps", []))
        if row >= first
    ]


def write_events(storage: Storage, record: RunRecord, first: int) -> None:
    """Write the iterations from `first` on.

    The file is named by `first`, so a stretch that is trained again replaces itself.
    """
    if not (rows := scalar_rows(record, first)):
        return
    started = (record.ended or time.time()) - record.seconds
    records = (scalars_record(steps, started + each["seconds"], each) for steps, each in rows)
    folder = events_folder(record.config_id, record.label)
    storage.write(f"{folder}/events.out.tfevents.{first:010}", b"".join(records), flush=False)
