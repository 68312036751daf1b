"""ray.log: what Ray, RLlib and the envs print during a launch. Only its latest part is kept."""

import contextlib
import io
import os
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from packtune.errors import SweepError
from packtune.hyperparameters.values import MIB
from packtune.secret_values import Mask
from packtune.store.files.layout import LOG
from packtune.store.files.storage import Storage

MAX_LOG_BYTES = 4 * MIB
_DROPPED = b"[earlier lines were dropped]\n"


class Log(io.TextIOBase):
    """A text file that drops its older half whenever it has grown past `MAX_LOG_BYTES`.

    It is cut in place, since native code may be appending through a copy of its descriptor.
    What that code has written is masked when the log is closed. Writing never raises: a full disk
    or a lost lease must surface as the sweep's own error.
    """

    encoding = "utf-8"

    def __init__(self, path: Path, storage: Storage, mask: Mask) -> None:
        self._mask = mask
        self._file, self._storage = path.open("a+b", buffering=0), storage
        self._lock, self.buffer = threading.RLock(), self._file

    def fileno(self) -> int:
        return self._file.fileno()

    def writable(self) -> bool:
        return True

    def write(self, text: str) -> int:
        with self._lock, contextlib.suppress(OSError, ValueError, SweepError):
            if self._storage.local:
                self._storage.guard()
            self._file.write(self._mask.text(text).encode(errors="backslashreplace"))
            if (size := os.fstat(self.fileno()).st_size) > MAX_LOG_BYTES:
                kept = os.pread(self.fileno(), MAX_LOG_BYTES // 2, size - MAX_LOG_BYTES // 2)
                self._file.truncate(0)
                self._file.write(_DROPPED + kept[kept.find(b"\n") + 1 :])
        return len(text)

    def close(self) -> None:
        self.write("")  # Cuts what native code has added since the last line.
        if self._mask:
            self._mask_all()
        self._file.close()
        super().close()

    def _mask_all(self) -> None:
        with self._lock, contextlib.suppress(OSError, ValueError, SweepError):
            if self._storage.local:
                self._storage.guard()
            content = os.fsdecode(os.pread(self.fileno(), 2 * MAX_LOG_BYTES, 0))
            if (masked := self._mask.text(content)) != content:
                self._file.truncate(0)
                self._file.write(os.fsencode(masked))


@contextlib.contextmanager
def open_log(storage: Storage, mask: Mask) -> Iterator[Log]:
    """Open the folder's log. For an object store it is a local file, uploaded at the end."""
    if storage.local:
        with Log(Path(storage.root, LOG), storage, mask) as log:
            yield log
        return
    with tempfile.NamedTemporaryFile() as file:
        try:
            with Log(Path(file.name), storage, mask) as log:
                yield log
        finally:
            with contextlib.suppress(SweepError):
                storage.write(LOG, file.read())
