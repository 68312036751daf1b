"""The sweep folder's format, as docs/folder.md describes it."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import pydantic_core

from packtune.analysis.records import RunRecord
from packtune.analysis.storage import PARTIAL, Location, Storage
from packtune.errors import BadInput
from packtune.search_spaces.reading import load_spec
from packtune.search_spaces.spec import Spec

FORMAT_VERSION = 1
MANIFEST, LOCK = "sweep.json", "driver.lock"


@dataclass
class Manifest:
    """`complete` is false from the start of a launch until it has done all that its spec asks."""

    spec: dict[str, Any]
    spec_folder: str
    planned_runs: int
    complete: bool = False
    launches: list[dict[str, Any]] = field(default_factory=list)
    format: int = FORMAT_VERSION

    def read_spec(self) -> Spec:
        return load_spec(self.spec)


class Folder:
    def __init__(self, location: Location) -> None:
        self.storage = Storage(location)
        self.location = self.storage.location

    def manifest(self) -> Manifest | None:
        data = self._read_json(MANIFEST)
        if data is None:
            return None
        version = data.get("format")
        if not isinstance(version, int):
            raise BadInput(f"{self.location}: {MANIFEST} was not written by packtune")
        if version > FORMAT_VERSION:
            raise BadInput(
                f"{self.location} has format {version}, and this packtune reads up to "
                f"{FORMAT_VERSION}: upgrade packtune"
            )
        return Manifest(**data)

    def require_manifest(self) -> Manifest:
        manifest = self.manifest()
        if manifest is None:
            raise BadInput(f"{self.location} is not a sweep folder: it has no {MANIFEST}")
        return manifest

    def write_manifest(self, manifest: Manifest) -> None:
        self.storage.write(MANIFEST, json.dumps(asdict(manifest), indent=1).encode())

    def record(self, key: str) -> RunRecord | None:
        data = self._read_json(f"runs/{key}.json")
        return None if data is None else RunRecord(**data)

    def records(self) -> Iterator[RunRecord]:
        for name in sorted(self.storage.sizes("runs")):
            is_record = name.endswith(".json") and not name.startswith(".")
            if is_record and (record := self.record(name.removesuffix(".json"))):
                yield record

    def write_record(self, record: RunRecord) -> None:
        self.storage.write(f"runs/{record.key}.json", pydantic_core.to_json(vars(record)))

    def discard_drafts(self) -> None:
        """Remove what a killed writer left half done."""
        for folder in ("", "runs/", "checkpoints/", "policies/"):
            for name in self.storage.sizes(folder):
                if name.endswith(PARTIAL):
                    self.storage.delete(folder + name)

    def _read_json(self, name: str) -> dict[str, Any] | None:
        content = self.storage.read(name)
        try:
            data = None if content is None else pydantic_core.from_json(content)
            if content is not None and not isinstance(data, dict):
                raise ValueError("not a JSON object")
        except ValueError as error:
            raise BadInput(f"{self.location}: {name} is damaged ({error})") from None
        return data
