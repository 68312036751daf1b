"""Gathers the code to upload to a cluster: packtune itself, and the folders of the user's code."""

import contextlib
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

import packtune
from packtune.algorithms.values import MIB, format_size
from packtune.errors import BadInput
from packtune.search_spaces.spec import Spec
from packtune.store.folder import MANIFEST
from packtune.user_code import code_file

# Ray's Jobs server takes a request of at most 100 MiB.
MAX_UPLOAD = 90 * MIB
IGNORE_FILE = ".packtuneignore"
PACKAGES = ("packtune", "sweeps", "search_spaces", "resources", "analysis")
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
        lines = path.read_text("utf-8-sig").splitlines() if path.exists() else []
        self._for_files = GitIgnoreSpec.from_lines(lines)
        # pathspec follows git only for files, so a folder is matched as if it were a file.
        self._for_folders = GitIgnoreSpec.from_lines(re.sub(r"/\s*$", "", line) for line in lines)

    def verdict(self, path: Path) -> bool | None:
        """Whether `path` is ignored, or None if no pattern matches it."""
        patterns = self._for_folders if path.is_dir() else self._for_files
        return patterns.check_file(path.relative_to(self._base)).include


def _is_ignored(path: Path, ignore_files: list[_IgnoreFile]) -> bool:
    """As in git, the nearest file with a matching pattern decides."""
    for ignore_file in reversed(ignore_files):
        if (verdict := ignore_file.verdict(path)) is not None:
            return verdict
    return False


def _files_in(folder: Path, ignore_files: list[_IgnoreFile]) -> Iterator[Path]:
    """The files to upload from a folder and all below it, under the ignore files above it."""
    ignore_files = [*ignore_files, _IgnoreFile(folder)]
    if not folder.is_dir():
        return
    for path in folder.iterdir():
        if _NEVER_UPLOADED.match_file(path.name) or _is_ignored(path, ignore_files):
            continue
        if path.is_file():
            yield path
        elif not path.is_symlink() and not any(
            (path / mark).exists() for mark in _SKIPPED_FOLDER_MARKS
        ):
            yield from _files_in(path, ignore_files)


def _ignore_files_above(folder: Path, spec: Spec) -> list[_IgnoreFile]:
    """The ignore files that apply to a code folder from outside it.

    The spec's ignore file also applies to a code folder that does not lie below it.
    """
    if not folder.is_relative_to(spec.folder):
        return [_IgnoreFile(spec.folder, base=folder)]
    above = [parent for parent in folder.parents[::-1] if parent.is_relative_to(spec.folder)]
    return [_IgnoreFile(parent) for parent in above]


def user_files(spec: Spec) -> tuple[Path, list[Path]]:
    """Find the user's files to upload. Returns a folder above them and the spec, and the files.

    There are none for a spec that names no code of its own, or names it by an absolute path.
    """
    folders = set()
    for reference in spec.code_references:
        path = code_file(reference, Path())
        package = reference.split(":")[0].split(".")[0]
        if path and not path.is_absolute():
            folders.add(Path(os.path.normpath(spec.folder / path)).parent)
        elif not path and any((spec.folder / f"{package}{end}").exists() for end in ("", ".py")):
            folders.add(spec.folder)
    root = Path(os.path.commonpath([spec.folder, *folders]))
    files, sizes = {}, Counter[str]()
    for folder in folders:
        for path in _files_in(folder, _ignore_files_above(folder, spec)):
            if path not in files:
                files[path] = path.stat().st_size
                sizes["/".join(path.relative_to(root).parts[:2])] += files[path]
    if sizes.total() > MAX_UPLOAD:
        biggest = "".join(f"\n  {format_size(n):>9}  {name}" for name, n in sizes.most_common(5))
        raise BadInput(
            f"the upload from {root} would be {format_size(sizes.total())}, and Ray takes "
            f"{format_size(MAX_UPLOAD)}. The biggest paths:{biggest}\n"
            f"List what the env does not need in {spec.folder / IGNORE_FILE}, as in a .gitignore."
        )
    return root, list(files)


@contextlib.contextmanager
def staged(spec: Spec) -> Iterator[tuple[Path, Path]]:
    """Copy all that is to be uploaded into a temporary folder.

    Yields that folder, which is Ray's working_dir, and where the spec's folder lies within it.
    """
    root, files = user_files(spec)
    with tempfile.TemporaryDirectory(prefix="packtune-upload-") as scratch:
        upload, ours = Path(scratch), Path(packtune.__file__).parent.parent
        for package in PACKAGES:
            skipped = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ours / package, upload / package, ignore=skipped)
        inside = "user" / spec.folder.relative_to(root)
        # The spec's own folder must exist for a path such as ../envs/maze.py to lead anywhere.
        (upload / inside).mkdir(parents=True)
        (upload / inside / "spec-folder").touch()
        for path in files:
            copy = upload / "user" / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
        yield upload, inside
