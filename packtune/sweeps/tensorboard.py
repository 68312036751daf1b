"""A run's history as TensorBoard event files, written whole, a stretch of iterations at a time."""

import struct
import time

from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

from packtune.analysis.records import RunRecord
from packtune.analysis.storage import Storage


def scalar_rows(record: RunRecord, first: int = 0) -> list[tuple[int, dict[str, float]]]:
    """Each iteration from `first` on, as its step count and its numbers."""
    columns = {
        name: each for name, each in record.history.items() if name not in ("iteration", "steps")
    }
    return [
        (steps, {n: each[row] for n, each in columns.items() if isinstance(each[row], int | float)})
        for row, steps in enumerate(record.history.get("steps", []))
        if row >= first
    ]


def write_events(storage: Storage, record: RunRecord, first: int) -> None:
    """The file is named by `first`, so a stretch that is trained again replaces itself."""
    started = (record.ended or time.time()) - record.seconds
    content = bytearray()
    for steps, numbers in scalar_rows(record, first):
        event = Event(step=steps, wall_time=started + numbers["seconds"])
        for name, value in numbers.items():
            event.summary.value.add(tag=name, simple_value=value)
        payload = event.SerializeToString()
        for part in (struct.pack("<Q", len(payload)), payload):
            content += part + struct.pack("<I", masked_crc32c(part))
    if content:
        folder = f"tensorboard/{record.config_id}/seed-{record.seed}"
        storage.write(f"{folder}/events.out.tfevents.{first:010}", bytes(content))
