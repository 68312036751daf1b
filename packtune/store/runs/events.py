"""TensorBoard's event files, as far as scalars need them.

The libraries that have this format import torch or TensorFlow, which costs a trial seconds.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# Each message's fields by number. A name in brackets is repeated, and a capital names a message.
_MESSAGES = {
    "Event": {1: "double wall_time", 2: "int64 step", 5: "Summary summary"},
    "Summary": {1: "Value [value]"},
    "Value": {1: "string tag", 2: "float simple_value", 8: "Tensor tensor"},
    "Tensor": {
        1: "int32 dtype",
        4: "bytes content",
        5: "float [floats]",
        6: "double [doubles]",
        7: "int32 [ints]",
        10: "int64 [longs]",
    },
}
# By TensorFlow's number for each type.
_TENSOR_TYPES = {1: "<f4", 2: "<f8", 3: "<i4", 9: "<i8"}
# A record is its length, that length's checksum, an event, and the event's checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")


def _event_class() -> Any:
    file: Any = descriptor_pb2.FileDescriptorProto(name="events.proto")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for number, (kind, field) in ((n, text.split()) for n, text in fields.items()):
            label = "LABEL_REPEATED" if field.startswith("[") else "LABEL_OPTIONAL"
            typed = {"type_name": kind} if kind in _MESSAGES else {"type": f"TYPE_{kind.upper()}"}
            message.field.add(name=field.strip("[]"), number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))


_Event = _event_class()


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return _CHECKSUM.pack(((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def scalars_record(step: int, wall_time: float, scalars: dict[str, float]) -> bytes:
    event = _Event(step=step, wall_time=wall_time)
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
    """Each record, up to the first that is not whole or not sound."""
    start = 0
    while (first := start + _LENGTH.size + _CHECKSUM.size) <= len(content):
        last = first + _LENGTH.unpack_from(content, start)[0]
        data, end = content[first:last], last + _CHECKSUM.size
        if end > len(content) or content[last:end] != _checksum(data):
            return
        event = _Event.FromString(data)
        has_hparams = any(each.tag.startswith("_hparams_/") for each in event.summary.value)
        yield Record(end - start, event.step, event.wall_time, dict(_scalars(event)), has_hparams)
        start = end


def _scalars(event: Any) -> Iterator[tuple[str, float]]:
    """torch writes a plain value, and TensorFlow and Flax a tensor with one entry."""
    for value in event.summary.value:
        if value.HasField("simple_value"):
            yield value.tag, value.simple_value
        elif (tensor := value.tensor).dtype in _TENSOR_TYPES:
            packed = np.frombuffer(tensor.content, _TENSOR_TYPES[tensor.dtype])[:2]
            entries = [*packed, *tensor.floats, *tensor.doubles, *tensor.ints, *tensor.longs]
            if len(entries) == 1:
                yield value.tag, float(entries[0])
