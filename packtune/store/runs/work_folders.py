"""The folder in which a user's own trainer works, with its log and its reports beside it."""

import contextlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from packtune.store.files.layout import work_folder
from packtune.store.files.storage import Location, Storage

FILES = "files"


class WorkFolder:
    """One run's part of the sweep folder, as local paths.

    For an object store it is a temporary copy, which `store` and `close` bring up to date there.
    """

    def __init__(self, location: Location, key: str) -> None:
        self._storage, self._name = Storage(location), work_folder(key)
        self._scratch = None if self._storage.local else tempfile.TemporaryDirectory()
        self._root = Path(self._scratch.name if self._scratch else self._storage.root, self._name)
        self.files, self.log = self._root / FILES, self._root / "output.log"
        self.reports, self.borrowed = self._root / "reports.jsonl", self._root / "borrowed.jsonl"
        self.is_borrowed: Callable[[Path], bool] = lambda path: False
        """Which files are there only while the run trains, and are not stored."""
        self.files.mkdir(parents=True, exist_ok=True)
        for name in self._storage.files_under(self._name) if self._scratch else ():
            if ".." not in Path(name).parts:
                (self._root / name).parent.mkdir(parents=True, exist_ok=True)
                (self._root / name).write_bytes(self._storage.read(f"{self._name}/{name}") or b"")
        self._stored = self._versions() if self._scratch else {}

    def _versions(self) -> dict[str, tuple[int, int]]:
        found = {}
        for folder, _, names in os.walk(self._root):
            for path in filter(Path.is_file, (Path(folder, name) for name in names)):
                if self.is_borrowed(path):
                    continue
                with contextlib.suppress(FileNotFoundError):
                    facts = path.stat()
                    found[str(path.relative_to(self._root))] = facts.st_size, facts.st_mtime_ns
        return found

    def store(self) -> None:
        """Upload what has changed, if the sweep is in an object store."""
        if not self._scratch:
            return
        versions = self._versions()
        for name in [name for name in versions if versions[name] != self._stored.get(name)]:
            with contextlib.suppress(FileNotFoundError):
                self._storage.write(f"{self._name}/{name}", (self._root / name).read_bytes())
        for name in self._stored.keys() - versions.keys():
            self._storage.delete(f"{self._name}/{name}")
        self._stored = versions

    def close(self) -> None:
        self.store()
        scratch, self._scratch = self._scratch, None
        if scratch:
            scratch.cleanup()
