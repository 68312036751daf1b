"""Writes a run's history as TensorBoard event files, and reads the scalars in a script's own.

The messages are TensorBoard's. Its writers and readers are not used: they need a local file and
start threads or load TensorFlow, and tensorboardX imports torch, which takes over a second.
"""

import struct
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event

from packtune.store.files.layout import events_folder
from packtune.store.files.storage import Storage
from packtune.store.runs.records import RunRecord

EVALUATION_SUFFIX = ".evaluation"
# By TensorFlow's number for each type.
_TENSOR_TYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8"}
# A record is its length, that length's checksum, an event, and the event's checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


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


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def scalars_record(step: int, wall_time: float, scalars: dict[str, float]) -> bytes:
    """One event with these scalars, as it stands in a file."""
    event = Event(step=step, wall_time=wall_time)
    for tag, value in scalars.items():
        event.summary.value.add(tag=tag, simple_value=value)
    content = event.SerializeToString()
    length = _LENGTH.pack(len(content))
    return length + _checksum(length) + content + _checksum(content)


class Record(NamedTuple):
    """One event, and the bytes that it takes in its file."""

    size: int
    step: int
    time: float
    scalars: dict[str, float]
    has_hparams: bool


def read_scalars(content: bytes) -> Iterator[Record]:
    """The events in a file's content, up to the first that is cut short or damaged."""
    start = 0
    while (first := start + _LENGTH.size + _CHECKSUM.size) <= len(content):
        last = first + _LENGTH.unpack_from(content, start)[0]
        data, end = content[first:last], last + _CHECKSUM.size
        if end > len(content) or content[last:end] != _checksum(data):
            return
        event = Event.FromString(data)
        has_hparams = any(each.tag.startswith("_hparams_/") for each in event.summary.value)
        yield Record(end - start, event.step, event.wall_time, dict(_scalars(event)), has_hparams)
        start = end


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    """An event's scalars. torch writes plain values, and TensorFlow and Flax tiny tensors."""
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif (tensor := value.tensor).dtype in _TENSOR_TYPES:
            packed = np.frombuffer(tensor.tensor_content, _TENSOR_TYPES[tensor.dtype])[:2]
            listed = *tensor.float_val, *tensor.double_val, *tensor.int_val, *tensor.int64_val
            entries = [*packed, *listed]
            if len(entries) == 1:
                yield value.tag, float(entries[0])
