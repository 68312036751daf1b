"""One driver to a folder."""

import contextlib
import fcntl
import os
import platform
from collections.abc import Iterator
from pathlib import Path

from packtune.analysis.folder import LOCK, Folder
from packtune.errors import BadInput


@contextlib.contextmanager
def locked(folder: Folder) -> Iterator[None]:
    """The kernel holds the lock for the process, so a driver that dies leaves none behind."""
    path = Path(folder.storage.root, LOCK)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise BadInput(f"cannot write to {folder.location}: {error.strerror}") from None
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = path.read_text() or "another process"
            raise BadInput(
                f"{folder.location} is in use by {holder}; one driver at a time"
            ) from None
        with contextlib.suppress(OSError):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {platform.node()}".encode())
        yield
