"""Reads and writes a sweep folder's manifest and run records. docs/folder.md has the format."""

import json
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any

import pydantic_core

from packtune.errors import BadInput
from packtune.search_spaces.reading import load_spec
from packtune.search_spaces.spec import Spec
from packtune.store.migrations import FORMAT_VERSION, upgraded_manifest
from packtune.store.records import RunRecord
from packtune.store.storage import PARTIAL, Location, Storage

MANIFEST, LOCK = "sweep.json", "driver.lock"
SUBFOLDERS = ("runs", "checkpoints", "policies", "search", "videos")
# Threads that read records from an object store, which is slow but serves many requests at once.
_READERS = 16


@dataclass
class Manifest:
    """The content of sweep.json: what the sweep is, and each launch that has worked on it.

    `routing` is the version of the rule by which `engine: auto` chooses; see engines/routing.py.
    `complete` is false from the start of a launch until it has done all that its spec asks.
    """

    spec: dict[str, Any]
    spec_folder: str
    planned_runs: int
    routing: int
    complete: bool = False
    launches: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT_VERSION

    def read_spec(self) -> Spec:
        """Validate the stored spec and return it as a `Spec`."""
        return load_spec(self.spec)


class Folder:
    """Access to the manifest and run records of one sweep, on a disk or in an object store."""

    def __init__(self, location: Location) -> None:
        self.storage = Storage(location)
        self.location = self.storage.location

    def manifest(self) -> Manifest | None:
        """Read the manifest, upgraded to the current format. None where there is none."""
        data = self.storage.read_json(MANIFEST)
        if data is None:
            return None
        version = data.get("format")
        if not isinstance(version, int) or version < 1:
            raise BadInput(f"{self.location}: {MANIFEST} was not written by packtune")
        if version > FORMAT_VERSION:
            raise BadInput(
                f"{self.location} has format {version}, and this packtune reads up to "
                f"{FORMAT_VERSION}: upgrade packtune"
            )
        return Manifest(**upgraded_manifest(data))

    def require_manifest(self) -> Manifest:
        manifest = self.manifest()
        if manifest is None:
            raise BadInput(f"{self.location} is not a sweep folder: it has no {MANIFEST}")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        self.storage.write(MANIFEST, json.dumps(asdict(manifest), indent=1).encode())

    def record(self, key: str) -> RunRecord | None:
        data = self.storage.read_json(f"runs/{key}.json")
        return None if data is None else RunRecord(**data)

    def records(self) -> Iterator[RunRecord]:
        names = [name for name in sorted(self.storage.sizes("runs")) if not name.startswith(".")]
        keys = [name.removesuffix(".json") for name in names if name.endswith(".json")]
        if self.storage.local:
            yield from filter(None, map(self.record, keys))
            return
        with ThreadPoolExecutor(_READERS) as pool:
            for start in range(0, len(keys), 16 * _READERS):
                yield from filter(None, pool.map(self.record, keys[start : start + 16 * _READERS]))

    def write_record(self, record: RunRecord) -> None:
        self.storage.write(f"runs/{record.key}.json", pydantic_core.to_json(vars(record)))

    def discard_drafts(self) -> None:
        """Delete the temporary files that a killed writer left behind."""
        for folder in ("", *(f"{name}/" for name in SUBFOLDERS)):
            for name in self.storage.sizes(folder):
                if name.endswith(PARTIAL):
                    self.storage.delete(folder + name)
