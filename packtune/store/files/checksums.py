"""Checksums, by which a file that was cut or changed after it was written is recognised."""

import functools
import json
import re
import zlib
from typing import Any, TypeVar

import pydantic
import pydantic_core

from packtune.errors import BadInput

Stored = TypeVar("Stored")

MISMATCH = "it does not match its checksum"
_KEY = "checksum"
_SEAL = re.compile(rb'\{"checksum":"(\w{8})",')


class Damaged(BadInput):
    """A file is not as packtune wrote it. `reason` says how that shows."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name} is damaged ({reason})")
        self.name, self.reason = name, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return Damaged, (self.name, self.reason)


def checksum(*parts: bytes | memoryview) -> str:
    """A CRC-32 as 8 hex digits. It guards against accidents, not against forgery."""
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"{value:08x}"


def _without_spacing(content: bytes) -> bytes:
    """Spacing is left out of a checksum, so that git or an editor may change line endings."""
    return content.translate(None, b" \t\r\n")


def sealed_json(data: dict[str, Any], readable: bool = False) -> bytes:
    """Encode a JSON object, with the checksum of the rest as its first entry."""
    rest = (json.dumps(data, indent=1).encode() if readable else pydantic_core.to_json(data))[1:]
    return f'{{"{_KEY}": "{checksum(_without_spacing(rest))}",'.encode() + rest


def parse_json(name: str, content: bytes) -> dict[str, Any]:
    """Decode the JSON object in the file `name`. Raises Damaged if it holds none."""
    if not content:
        raise Damaged(name, "it is empty")
    try:
        data = pydantic_core.from_json(content, cache_strings="keys")
    except ValueError as error:
        raise Damaged(name, str(error)) from None
    if not isinstance(data, dict):
        raise Damaged(name, "it is not a JSON object")
    return data


def check_seal(name: str, content: bytes, data: dict[str, Any]) -> bool:
    """Verify the checksum of a decoded file, and take it out of `data`.

    Returns whether there was one: files of formats 1 and 2 have none.
    """
    if _KEY not in data:
        return False
    del data[_KEY]
    compact = _without_spacing(content)
    seal = _SEAL.match(compact)
    if not seal or seal[1].decode() != checksum(compact[seal.end() :]):
        raise Damaged(name, MISMATCH)
    return True


def unsealed_json(name: str, content: bytes) -> tuple[dict[str, Any], bool]:
    """Decode and verify a file. Returns its object, and whether it had a checksum."""
    data = parse_json(name, content)
    return data, check_seal(name, content, data)


_validator: Any = functools.cache(pydantic.TypeAdapter)


def build(kind: type[Stored], name: str, data: dict[str, Any], is_verified: bool) -> Stored:
    """Make the dataclass that a file holds. One that no checksum vouches for is checked by type."""
    try:
        if not is_verified:
            _validator(kind).validate_python(data)
        return kind(**data)
    except (TypeError, pydantic.ValidationError):
        raise Damaged(name, "it does not have the entries that it should") from None
