"""Follows a sweep's records while another process writes them."""

import contextlib
from collections.abc import Iterator

from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import RECORD
from packtune.store.folder import Folder
from packtune.store.runs.records import RunRecord


class RecordFollower:
    """Gives `watch` and the trackers the records that may have changed since their last look.

    A running run's record is read each time, and an ended one's only when its size has changed.

    `keys` are those of the folder's records at the last look.
    """

    def __init__(self, folder: Folder) -> None:
        self._folder = folder
        self._settled: dict[str, int] = {}
        self.keys: set[str] = set()

    def changed(self) -> Iterator[RunRecord]:
        """Take another look. If the caller raises on a record, the next look gives it again."""
        files = self._folder.storage.sizes("runs").items()
        sizes = {named[1]: size for name, size in files if (named := RECORD.fullmatch(name))}
        self.keys = set(sizes)
        for key in sorted(key for key, size in sizes.items() if self._settled.get(key) != size):
            record, owner = None, None
            with contextlib.suppress(Damaged):
                record, owner = self._folder.record_and_owner(key)
            if record and record.key == key and owner in (None, self._folder.sweep_id):
                yield record
            if not record or record.status != "running":
                self._settled[key] = sizes[key]
