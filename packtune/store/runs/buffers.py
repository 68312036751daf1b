"""A run's replay buffer in the folder, kept apart from its checkpoint so that it is written once.

A buffer's rows are numbered from the start of its run, and never change. They are stored in parts,
and a checkpoint lists the parts that it needs.
"""

import pickle
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from packtune.store.files.checksums import Damaged, checksum
from packtune.store.files.layout import BUFFER_PART, buffer_folder, checkpoint_name, draft_of
from packtune.store.files.pickle_seal import check_pickle, sealed_checksum, sealed_pickle
from packtune.store.files.unpickling import DATA, unpickled
from packtune.store.folder import Folder

REPLAY = "replay_parts"
"""The entry of an engine's state that holds its `SavedBuffer`."""
PART_BYTES = 2**26
_PART_OR_DRAFT = re.compile(f"{BUFFER_PART.pattern}|{draft_of(BUFFER_PART.pattern)}")


class Rows(NamedTuple):
    """The rows from `first` up to `last`. Each array has them as its first axis."""

    first: int
    last: int
    arrays: dict[str, np.ndarray]


@dataclass(frozen=True)
class SavedBuffer:
    """A replay buffer on its way to or from the folder. It has the rows `first` up to `last`.

    `read(start)` gives copies that cover the rows from `start` on. Where the buffer is a trainer's,
    call it before the next iteration. `parts` names its files, where it is a folder's.
    `unsettled` is plain data about any later rows, which may still change. The checkpoint holds it.
    """

    first: int
    last: int
    row_bytes: int
    read: Callable[[int], Iterator[Rows]]
    parts: Sequence[str] = ()
    unsettled: Mapping[str, Any] = field(default_factory=dict)

    @property
    def size(self) -> int:
        return (self.last - self.first) * self.row_bytes


class BufferUpdate(NamedTuple):
    """What saving a buffer takes: the `new_parts` to write, and a `listing` for the checkpoint."""

    listing: dict[str, Any]
    new_parts: dict[str, bytes]


def _last_of(part: str) -> int:
    return int(part.split("-")[1])


class BufferFiles:
    """Reads and writes the files of one run's replay buffer. `parts` names those in use."""

    def __init__(self, folder: Folder, key: str, parts: Sequence[str] = ()) -> None:
        self._folder, self._key, self._parts = folder, key, list(parts)
        self._storage, self._path = folder.storage, buffer_folder(key)

    def update_for(self, buffer: SavedBuffer) -> BufferUpdate:
        """Copy the rows that no part holds yet.

        A part's name has its checksum, so it never replaces one that an older checkpoint needs.
        """
        kept, new = [part for part in self._parts if _last_of(part) > buffer.first], {}
        for rows in buffer.read(max([buffer.first, *map(_last_of, kept)])):
            content = pickle.dumps(tuple(rows), protocol=5)
            part = f"{rows.first}-{rows.last}-{checksum(content)}.pickle"
            new[part] = sealed_pickle(content, self._folder.sweep_id, self._key)
        sizes = {"first": buffer.first, "last": buffer.last, "row_bytes": buffer.row_bytes}
        unsettled = {"unsettled": buffer.unsettled} if buffer.unsettled else {}
        return BufferUpdate({**sizes, **unsettled, "parts": [*kept, *new]}, new)

    def write(self, update: BufferUpdate, checkpoint: bytes) -> None:
        """Write the new parts and then the checkpoint, so that a kill leaves it no part short."""
        for part, content in update.new_parts.items():
            self._storage.write(f"{self._path}/{part}", content)
        self._storage.write(checkpoint_name(self._key), checkpoint)
        self._parts = update.listing["parts"]
        self.delete_others()

    def delete_others(self) -> None:
        """Delete the parts that are not in use. Call this once no checkpoint lists them."""
        found = set(filter(_PART_OR_DRAFT.fullmatch, self._storage.sizes(self._path)))
        for part in found - set(self._parts):
            self._storage.delete(f"{self._path}/{part}")
        if found and not self._parts:
            self._storage.delete_if_empty(self._path)

    def _verified(self, part: str) -> bytes:
        name = f"{self._path}/{part}"
        if (content := self._storage.read(name)) is None:
            raise Damaged(name, "it is missing")
        check_pickle(name, content, self._folder.sweep_id, self._key)
        if not part.endswith(f"-{sealed_checksum(content)}.pickle"):
            raise Damaged(name, "it is not the part that its name says")
        return content

    def opened(
        self, first: int, last: int, row_bytes: int, unsettled: Mapping[str, Any] | None = None
    ) -> SavedBuffer:
        """Verify the parts, and give a buffer that reads them one at a time. Raises Damaged."""

        def read(start: int) -> Iterator[Rows]:
            for part in self._parts:
                if _last_of(part) > start:
                    yield Rows(*unpickled(self._verified(part), DATA))

        for part in self._parts:
            self._verified(part)
        return SavedBuffer(first, last, row_bytes, read, self._parts, unsettled or {})

    def damaged(self) -> Iterator[Damaged]:
        """Verify all the parts in the folder, whether or not a checkpoint lists them."""
        for part in sorted(filter(BUFFER_PART.fullmatch, self._storage.sizes(self._path))):
            try:
                self._verified(part)
            except Damaged as damage:
                yield damage
