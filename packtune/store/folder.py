"""Reads and writes a sweep folder's manifest and run records (see docs/reference/folder.md)."""

import contextlib
import json
import uuid
from collections import Counter
from functools import cached_property

from packtune.errors import BadInput
from packtune.search_spaces.configs import digest
from packtune.secret_values import Mask
from packtune.store.files.checksums import Damaged, build, sealed_json, unsealed_json
from packtune.store.files.layout import MANIFEST, MANIFEST_COPY, RECORD, record_name
from packtune.store.files.ownership import FolderKey
from packtune.store.files.storage import Location, Storage
from packtune.store.manifest import Manifest, read_manifest
from packtune.store.runs.journal import History, Journal, length_of
from packtune.store.runs.records import RunRecord, as_fields
from packtune.store.stored_secrets import Originals, with_secrets

REPAIR = "`packtune run` with the same spec repairs the folder"


class Folder:
    """Access to the manifest and run records of one sweep, on a disk or in an object store.

    `mask` hides the sweep's secrets in each record that is read or written. With `is_trusted`,
    a checkpoint is unpickled whoever has written it.
    """

    def __init__(self, location: Location) -> None:
        self.storage = Storage(location)
        self.location = self.storage.location
        self.mask, self.is_trusted = Mask(), False

    @cached_property
    def key(self) -> FolderKey:
        """The user's key for this folder. A trial is handed the driver's, and sets it here."""
        for name in (MANIFEST, MANIFEST_COPY):
            with contextlib.suppress(BadInput):
                if (manifest := read_manifest(self.storage, name)) and manifest.salt:
                    return FolderKey.with_salt(str(manifest.salt))
        return FolderKey.for_new_folder(self.location)

    @cached_property
    def sweep_id(self) -> str | None:
        """The id that marks this sweep's files. It is read from the manifest unless it was set."""
        return self.require_manifest().sweep_id

    def require_manifest(self) -> Manifest:
        """Read the manifest. Raises BadInput where it is missing or damaged."""
        copy = None
        # The copy is read first, since a driver writes it last.
        with contextlib.suppress(BadInput):
            copy = read_manifest(self.storage, MANIFEST_COPY)
        try:
            manifest = read_manifest(self.storage)
            self.check_against_copy(manifest, copy)
        except Damaged as damage:
            raise BadInput(f"{self.location}: {damage}; {REPAIR}") from None
        if manifest is None and self.storage.exists(MANIFEST_COPY):
            raise BadInput(f"{self.location}: {MANIFEST} is missing; {REPAIR}")
        if manifest is None:
            raise BadInput(f"{self.location} is not a sweep folder: it has no {MANIFEST}")
        self.sweep_id = manifest.sweep_id
        if manifest.originals and not self.mask:  # Format 4 and earlier stored secrets as typed.
            self.mask = Mask(Mask.of(with_secrets(manifest.spec, manifest.originals)).typed)
        return manifest

    def check_against_copy(self, manifest: Manifest | None, copy: Manifest | None) -> None:
        """Raise Damaged if the manifest is whole, but not the one that this sweep last wrote."""
        if not manifest or not copy:
            return
        if manifest.sweep_id != copy.sweep_id and self.owners()[copy.sweep_id]:
            raise Damaged(MANIFEST, "it is another sweep's")
        if manifest.sweep_id == copy.sweep_id and len(manifest.launches) < len(copy.launches):
            raise Damaged(MANIFEST, "it is an older version")

    def owners(self) -> Counter[str | None]:
        """How many of the records that can be read name each sweep."""
        owners: Counter[str | None] = Counter()
        for named in filter(None, map(RECORD.fullmatch, self.storage.sizes("runs"))):
            with contextlib.suppress(Damaged):
                owners[self.record_and_owner(named[1])[1]] += 1
        return owners

    def write_manifest(self, manifest: Manifest) -> None:
        """Write the manifest, twice since nothing can replace it. One with no id is given one."""
        self.sweep_id = manifest.sweep_id = manifest.sweep_id or uuid.uuid4().hex[:12]
        if manifest.originals:
            secrets = self.key.locked(json.dumps(manifest.originals).encode())
            manifest.salt, manifest.secrets = self.key.salt, secrets
        stored = {name: each for name, each in vars(manifest).items() if name != "originals"}
        if not manifest.algorithms:
            del stored["algorithms"]  # So that a release without that entry reads the manifest.
        content = sealed_json(stored, readable=True)
        for name in (MANIFEST, MANIFEST_COPY):
            self.storage.write(name, content)

    def originals(self, manifest: Manifest) -> Originals:
        """Decrypt the secrets that were typed into the spec. Empty if another key locked them."""
        content = manifest.secrets and self.key.unlocked(manifest.secrets)
        return (json.loads(content) if content else {}) | manifest.originals

    def record(self, key: str) -> RunRecord | None:
        """A run's record with its history, or None if it has none. Raises Damaged."""
        return self.record_and_owner(key)[0]

    def record_and_owner(self, key: str) -> tuple[RunRecord | None, str | None]:
        """The record that is stored under a key, and the id of the sweep that wrote it."""
        name = record_name(key)
        content = self.storage.read(name)
        while content is not None:
            data, is_sealed = unsealed_json(name, content)
            owner = data.pop("sweep_id", None)
            record = build(RunRecord, name, as_fields(data), is_sealed).masked(self.mask)
            if not is_sealed:
                _check_consistent(name, record)
            if record.history or not record.iterations:
                return record, owner
            history = Journal(self.storage, key).read()
            # A journal goes when its run ends, which may have happened since the record was read.
            is_short = length_of(history) < record.iterations
            if not is_short or (latest := self.storage.read(name)) == content:
                record.set_history(history)
                return record, owner
            content = latest
        return None, None

    def write_record(self, record: RunRecord) -> None:
        """Write a record with its whole history. Do so only when its run ends or leaves a trial."""
        self._write(record, record.history)
        Journal(self.storage, record.key).delete()

    def write_progress(self, record: RunRecord, journal: Journal, flush: bool = False) -> None:
        """Write the record of a run that is training. Its history goes into its journal."""
        journal.add(record, flush)
        self._write(record, {})

    def _write(self, record: RunRecord, history: History) -> None:
        stored = record.masked(self.mask).as_stored()
        data = {"sweep_id": self.sweep_id} | stored | {"history": history}
        self.storage.write(record_name(record.key), sealed_json(data))


def _check_consistent(name: str, record: RunRecord) -> None:
    """Catch what damage can be seen in a record that has no checksum."""
    needed = {"steps", "seconds", "score", "episodes"} if record.iterations else set()
    lengths = {len(values) for values in record.history.values()}
    if lengths - {record.iterations} or not needed <= record.history.keys():
        raise Damaged(name, "its history does not have a row for each iteration")
    identity = [record.config_id, record.seed]
    if record.run_id not in (digest(identity), digest([*identity, record.env])):
        raise Damaged(name, "its id does not follow from its config and seed")
