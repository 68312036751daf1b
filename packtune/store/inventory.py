"""Takes stock of a sweep folder: which records count as its runs, and which files are amiss."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from packtune.store.decisions import read_decisions
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import (
    MANIFEST,
    RECORD,
    buffer_folder,
    checkpoint_name,
    record_name,
)
from packtune.store.files.pickle_seal import check_pickle
from packtune.store.files.storage import READERS
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.store.migrations import upgrade_record
from packtune.store.runs.buffers import BufferFiles
from packtune.store.runs.policies import read_policy
from packtune.store.runs.records import RunRecord
from packtune.store.tournament import read_tournament

UNLISTED = f"{MANIFEST} does not list it"
"""The reason for a record of this sweep, or of a copy of it, that is newer than the manifest."""

_Read = tuple[RunRecord | None, str | None] | Damaged


class Inventory:
    """Reads a folder's records, and sorts them into its own, the damaged and the foreign ones.

    The attributes are filled as `records` is iterated, so exhaust that first.
    """

    def __init__(self, folder: Folder, manifest: Manifest) -> None:
        self._folder, self._manifest, self._listed = folder, manifest, manifest.runs
        # Any later rerun is one of `verify`, which adds it to a sweep that is complete.
        self._reruns = manifest.spec.get("checks", {}).get("reruns", 0)
        self._policies: dict[str, str | None] = {}
        self.keys: set[str] = set()
        """The keys of the sweep's runs and reruns."""
        self.damaged: list[Damaged] = []
        """The records that cannot be read."""
        self.strays: dict[str, str] = {}
        """The files that look like records and are not counted, each with the reason."""

    def records(self) -> Iterator[RunRecord]:
        """Read the sweep's own records, in the order of their keys."""
        keys = []
        for file in sorted(self._folder.storage.sizes("runs")):
            if named := RECORD.fullmatch(file):
                keys.append(named[1])
            elif file.endswith(".json") and not file.startswith("."):
                self.strays[f"runs/{file}"] = "it does not have a run's name"
        for key, read in zip(keys, self._read_all(keys), strict=True):
            if isinstance(read, Damaged):
                self.damaged.append(read)
            elif record := read[0]:
                if reason := self._why_foreign(key, record, read[1]):
                    self.strays[record_name(key)] = reason
                    continue
                self.keys.add(key)
                upgrade_record(record, self._manifest.spec.get("env", ""))
                if record.status == "finished" and not record.rerun:
                    self._policies[key] = record.fingerprint
                yield record

    def _read_all(self, keys: list[str]) -> Iterator[_Read]:
        if self._folder.storage.local:
            yield from map(self._read, keys)
            return
        with ThreadPoolExecutor(READERS) as pool:
            for start in range(0, len(keys), 16 * READERS):
                yield from pool.map(self._read, keys[start : start + 16 * READERS])

    def _read(self, key: str) -> _Read:
        try:
            return self._folder.record_and_owner(key)
        except Damaged as damage:
            return damage

    def _why_foreign(self, key: str, record: RunRecord, owner: str | None) -> str | None:
        """Why a record does not count as this sweep's. One of format 1 or 2 names no `owner`."""
        if record.key != key:
            return f"it holds run {record.key}"
        if owner and owner != self._manifest.sweep_id:
            return "it is from another sweep"
        if self._listed is None:
            return None
        is_settled = self._manifest.complete and record.rerun <= self._reruns
        if key not in self._listed:
            if not owner:
                return "it is from another sweep"
            return UNLISTED if is_settled else None
        if is_settled and record.fingerprint != self._listed[key]:
            return "it is not the record with which the sweep ended"
        return None

    def missing(self) -> list[str]:
        """The names of the records that the manifest lists and that are gone."""
        unreadable = {damage.name for damage in self.damaged}
        lost = (self._listed or {}).keys() - self.keys
        lost = {key for key in lost if int(key.rpartition("-")[2]) <= self._reruns}
        return sorted({record_name(key) for key in lost} - unreadable)

    def damaged_files(self) -> list[Damaged]:
        """Verify the search's files, the tournament and, on a disk, the checkpoints and policies.

        In an object store that would download them all, so there each is verified when it is used.
        It loads no pickle.
        """
        storage = self._folder.storage
        found = [each for each in read_decisions(self._folder) if isinstance(each, Damaged)]
        try:
            if self._manifest.spec.get("self_play"):
                read_tournament(self._folder)
        except Damaged as damage:
            found.append(damage)
        with_buffers = storage.sizes("checkpoints") if storage.local else {}
        for key in sorted(self.keys) if storage.local else ():
            name = checkpoint_name(key)
            try:
                if (content := storage.read(name)) is not None:
                    check_pickle(name, content, self._manifest.sweep_id, key)
            except Damaged as damage:
                found.append(damage)
            if buffer_folder(key).removeprefix("checkpoints/") in with_buffers:
                found += BufferFiles(self._folder, key).damaged()
            try:
                if key in self._policies:
                    read_policy(storage, key, self._policies[key])
            except Damaged as damage:
                found.append(damage)
        return found
