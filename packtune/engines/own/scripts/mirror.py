"""Mirrors a script's repository into its run's folder, so that what it writes stays there.

Small files are copied. Large ones, large folders and hidden entries, which may hold secrets, are
linked. `startup/_packtune_links.py` replaces a link before Python writes through it. What the
script has not changed is removed again.
"""

import contextlib
import json
import os
import shutil
from collections import deque
from pathlib import Path

from packtune.hyperparameters.values import MIB
from packtune.store.files.layout import MANIFEST

MOST_ENTRIES, MOST_BYTES = 5000, 64 * MIB

Version = tuple[int, int]


def _version(path: Path) -> Version | None:
    with contextlib.suppress(OSError):
        facts = path.stat()
        return facts.st_size, facts.st_mtime_ns
    return None


class Mirror:
    """A mirror of `source` in `folder`. The file `journal` lists the copies, in case of a crash."""

    def __init__(self, source: Path, folder: Path, journal: Path) -> None:
        self.source, self._folder, self._journal = source, folder, journal
        self._copies: dict[str, Version | None] = {}
        """Each copied file's version, and None for each folder."""
        self._linked: dict[Path, Version | None] = {}

    @property
    def has_links(self) -> bool:
        return bool(self._linked)

    def fill(self, without: Path, cwd: Path = Path()) -> None:
        """Copy or link the source's files in. Any that the run wrote at an earlier launch stay.

        `without` is the sweep's folder, which is left out. The folders on the way to `cwd`, a
        relative path, are real ones and never links.
        """
        self.clear()
        folders, files, links = self._plan(without.resolve(), {cwd, *cwd.parents})
        with self._journal.open("w", buffering=1) as journal:
            print(json.dumps(str(self.source)), file=journal)

            def enter(name: Path, version: Version | None) -> None:
                self._copies[str(name)] = version
                print(json.dumps([str(name), version]), file=journal)

            for name in folders:
                enter(name, None)
                with contextlib.suppress(FileExistsError, NotADirectoryError):
                    (self._folder / name).mkdir()
            draft = self._journal.with_suffix(".partial")
            for name in filter(self._is_free, files):
                # A file may have gone since it was listed, or be for others' eyes.
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    enter(name, _version(Path(shutil.copy2(self.source / name, draft))))
                    draft.replace(self._folder / name)
        for name in filter(self._is_free, links):
            (self._folder / name).symlink_to(self.source / name)
            self._linked[name] = _version(self.source / name)

    def _is_free(self, name: Path) -> bool:
        return (self._folder / name).parent.is_dir() and not os.path.lexists(self._folder / name)

    def _plan(self, without: Path, needed: set[Path]) -> tuple[list[Path], list[Path], list[Path]]:
        """List the folders to make, the files to copy and the links, upper levels first."""
        folders, links, sizes = [], [], {}
        queue, room = deque([Path()]), MOST_ENTRIES
        while queue:
            folder = queue.popleft()
            try:
                entries = {each.name: each for each in os.scandir(self.source / folder)}
            except OSError:
                continue
            if folder not in needed:
                is_ours = (self.source / folder).resolve() in (without, without / "work")
                if is_ours or _is_sweep(entries):
                    continue
                is_installed = entries.keys() & {"pyvenv.cfg", "conda-meta"}
                # No one folder may take all the room.
                if is_installed or len(entries) > room / 2:
                    links.append(folder)
                    continue
            folders += [folder] if folder.name else []
            room -= len(entries)
            for name, entry in sorted(entries.items()):
                if "tfevents" in name or name == "__pycache__":
                    continue
                if folder / name not in needed and (entry.is_symlink() or name.startswith(".")):
                    links.append(folder / name)
                elif entry.is_dir():
                    queue.append(folder / name)
                elif entry.is_file() and (version := _version(Path(entry.path))):
                    sizes[folder / name] = version[0]
        files: list[Path] = []
        room = MOST_BYTES
        for path in sorted(sizes, key=sizes.__getitem__):
            room -= sizes[path]
            (files if room >= 0 else links).append(path)
        return folders, files, links

    def is_borrowed(self, path: Path) -> bool:
        """Whether a file is only there for the mirror, and so is not stored as the run's output."""
        if not path.is_relative_to(self._folder):
            return path in (self._journal, self._journal.with_suffix(".partial"))
        name = path.relative_to(self._folder)
        if path.is_symlink():
            return path.readlink() == self.source / name
        return "__pycache__" in name.parts or self._copies.get(str(name), ()) == _version(path)

    def changed_originals(self) -> list[Path]:
        """The linked files that have changed in the repository since the links were made."""
        linked = (name for name in self._linked if (self.source / name).is_file())
        return [name for name in linked if _version(self.source / name) != self._linked[name]]

    def clear(self) -> None:
        """Remove the mirror, also one left by a killed launch, and keep what the run wrote."""
        if not self._journal.exists():
            return
        entries = []
        with contextlib.suppress(ValueError):  # The last line may be cut short.
            for line in self._journal.read_text().splitlines():
                entries.append(json.loads(line))
        earlier = Mirror(Path(entries[0]) if entries else self.source, self._folder, self._journal)
        earlier._copies = {name: version and tuple(version) for name, version in entries[1:]}
        earlier._remove_borrowed()
        self._journal.unlink()
        self._copies, self._linked = {}, {}

    def _remove_borrowed(self) -> None:
        for folder, inner, names in os.walk(self._folder, topdown=False):
            for path in (Path(folder, name) for name in (*names, *inner)):
                name = path.relative_to(self._folder)
                if path.is_symlink() or not path.is_dir():
                    if self.is_borrowed(path):
                        path.unlink()
                elif str(name) in self._copies or path.name == "__pycache__":
                    with contextlib.suppress(OSError):  # It holds something of the run's.
                        path.rmdir()


def _is_sweep(entries: dict[str, os.DirEntry[str]]) -> bool:
    return MANIFEST in entries and bool(entries.keys() & {"runs", "work"})
