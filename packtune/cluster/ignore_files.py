"""Finds the files of a code folder that go to a cluster, and leaves out those that are ignored."""

import re
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from packtune.errors import BadInput
from packtune.store.layout import MANIFEST

IGNORE_FILE = ".packtuneignore"
# No ignore file brings these back, since hidden files often hold secrets.
_NEVER_UPLOADED = GitIgnoreSpec.from_lines(
    [".*", "__pycache__", "node_modules", "*.pyc", "*.egg-info", "results", "wandb", "mlruns"]
)
# A folder that holds one of these is a sweep's results, or a Python environment.
_SKIPPED_FOLDER_MARKS = (MANIFEST, "pyvenv.cfg", "conda-meta")


class _IgnoreFile:
    """The patterns of the ignore file in `folder`, matched against paths relative to `base`."""

    def __init__(self, folder: Path, base: Path | None = None) -> None:
        path, self._base = folder / IGNORE_FILE, base or folder
        try:
            lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
            self._for_files = GitIgnoreSpec.from_lines(lines)
            # pathspec follows git only for files, so a folder is matched as if it were a file.
            self._for_folders = GitIgnoreSpec.from_lines(
                re.sub(r"/\s*$", "", each) for each in lines
            )
        except ValueError as error:
            raise BadInput(f"{path}: expected .gitignore patterns in UTF-8; {error}") from None

    def verdict(self, path: Path) -> bool | None:
        """Whether `path` is ignored, or None if no pattern matches it."""
        patterns = self._for_folders if path.is_dir() else self._for_files
        return patterns.check_file(path.relative_to(self._base)).include


def files_to_upload(folder: Path, spec_folder: Path) -> Iterator[Path]:
    """The wanted files in a code folder and all below it.

    The ignore file beside the spec also applies to a code folder that does not lie below it.
    """
    if not folder.is_relative_to(spec_folder):
        return _walk(folder, [_IgnoreFile(spec_folder, base=folder)])
    above = [parent for parent in folder.parents[::-1] if parent.is_relative_to(spec_folder)]
    return _walk(folder, list(map(_IgnoreFile, above)))


def _walk(folder: Path, ignore_files: list[_IgnoreFile]) -> Iterator[Path]:
    if not folder.is_dir():
        return
    ignore_files = [*ignore_files, _IgnoreFile(folder)]
    for path in folder.iterdir():
        if _NEVER_UPLOADED.match_file(path.name) or _is_ignored(path, ignore_files):
            continue
        if path.is_file():
            yield path
        elif not (
            path.is_symlink() or any((path / mark).exists() for mark in _SKIPPED_FOLDER_MARKS)
        ):
            yield from _walk(path, ignore_files)


def _is_ignored(path: Path, ignore_files: list[_IgnoreFile]) -> bool:
    """As in git, the nearest file with a matching pattern decides."""
    for ignore_file in reversed(ignore_files):
        if (verdict := ignore_file.verdict(path)) is not None:
            return verdict
    return False
