"""A checkpoint's header, by which it is verified without being unpickled.

The header is itself pickle code, which pushes a text and drops it. So the file stays a pickle.
"""

import pickle
import re

from packtune.store.files.checksums import MISMATCH, Damaged, checksum
from packtune.store.files.ownership import FolderKey

_START = pickle.PROTO + b"\x05"
_HEADER = re.compile(
    re.escape(_START + pickle.UNICODE) + rb"packtune (\S+) (\S+) (\w{8})(?: (\w{64}))?\n0"
)


def sealed_pickle(
    content: bytes, sweep_id: str | None, key: str, signer: FolderKey | None = None
) -> bytes:
    """Put the sweep's id, the run's key, a checksum and any signature in front of a pickle."""
    signature = f" {signer.signature(content)}" if signer else ""
    text = f"packtune {sweep_id} {key} {checksum(content)}{signature}\n".encode()
    return _START + pickle.UNICODE + text + pickle.POP + content


def is_signed(content: bytes, signer: FolderKey) -> bool:
    header = _HEADER.match(content)
    if not (header and header[4]):
        return False
    return signer.has_signed(memoryview(content)[header.end() :], header[4].decode())


def without_seal(content: bytes) -> bytes:
    header = _HEADER.match(content)
    return content[header.end() :] if header else content


def sealed_checksum(content: bytes) -> str | None:
    """The checksum that a header states."""
    header = _HEADER.match(content)
    return header[3].decode() if header else None


def check_pickle(name: str, content: bytes, sweep_id: str | None, key: str) -> bool:
    """Raise Damaged unless this is the whole checkpoint of the run with this key.

    Returns whether it has a header. One of format 1 or 2 has none, and only its ends are checked.
    """
    if not content:
        raise Damaged(name, "it is empty")
    if header := _HEADER.match(content):
        if header[3].decode() != checksum(memoryview(content)[header.end() :]):
            raise Damaged(name, MISMATCH)
        if (header[1], header[2]) != (str(sweep_id).encode(), key.encode()):
            raise Damaged(name, "it is that of another run")
    elif (content[:1], content[2:3], content[-1:]) != (pickle.PROTO, pickle.FRAME, pickle.STOP):
        raise Damaged(name, "it is not a whole checkpoint")
    return header is not None
