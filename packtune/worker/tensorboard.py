"""Writes a run's history as TensorBoard event files, a whole file per stretch of iterations."""

import time

from packtune.store.files.layout import events_folder
from packtune.store.files.storage import Storage
from packtune.store.runs.events import scalars_record
from packtune.store.runs.records import RunRecord

EVALUATION_SUFFIX = ".evaluation"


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


def evaluation_rows(record: RunRecord) -> dict[int, dict[str, float]]:
    """A run's final evaluations by their step counts. It has one for each time that it stopped."""
    return {
        each["steps"]: {name: value for name, value in each["values"].items() if value is not None}
        for each in record.evaluations
    }


def write_events(storage: Storage, record: RunRecord, first: int) -> None:
    """Write the iterations from `first` on, and the evaluations since the one before them.

    A file is named by its first iteration, so a stretch that is trained again replaces itself.
    An evaluation's file sorts between the stretches around it, as TensorBoard reads them by name.
    """
    started = (record.ended or time.time()) - record.seconds
    name = f"{events_folder(record.config_id, record.label)}/events.out.tfevents."
    if rows := scalar_rows(record, first):
        events = (scalars_record(steps, started + each["seconds"], each) for steps, each in rows)
        storage.write(f"{name}{first:010}", b"".join(events), flush=False)
    if evaluations := evaluation_rows(record):
        for row in range(max(first - 1, 0), record.iterations):
            if scalars := evaluations.get(steps := record.history["steps"][row]):
                event = scalars_record(steps, started + record.history["seconds"][row], scalars)
                storage.write(f"{name}{row:010}{EVALUATION_SUFFIX}", event, flush=False)
