"""Finds the files of a project that may go to a cluster, and says why the others may not."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from packtune.errors import BadInput
from packtune.store.layout import MANIFEST

IGNORE_FILE, _GITS = ".packtuneignore", ".gitignore"
# No ignore file brings these back, since hidden files often hold secrets.
_NEVER_UPLOADED = GitIgnoreSpec.from_lines(
    [".*", "__pycache__", "node_modules", "*.pyc", "*.egg-info", "results", "wandb", "mlruns"]
)
# A folder that holds one of these is a sweep's results, or a Python environment.
_SKIPPED_FOLDER_MARKS = (MANIFEST, "pyvenv.cfg", "conda-meta")

AS_USUAL = "it is hidden, a result or a cache"
BY_GIT = "git ignores it"
BY_OUR_FILE = f"a {IGNORE_FILE} lists it"
BY_LINK = "it is a link to a folder, or to a file that is left out or lies outside the project"


class _IgnoreFile:
    """The patterns of the file at `path`, matched against paths relative to `base`."""

    def __init__(self, path: Path, base: Path) -> None:
        self._base = base
        try:
            lines = path.read_text("utf-8-sig").splitlines() if path.is_file() else []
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


def _verdict(path: Path, ignore_files: list[_IgnoreFile]) -> bool | None:
    """As in git, the nearest file with a matching pattern decides."""
    verdicts = (each.verdict(path) for each in reversed(ignore_files))
    return next((each for each in verdicts if each is not None), None)


def _repository(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def _gits_other_files(repository: Path) -> list[Path]:
    """The user's ignore file for all repositories, and then this one's own that is not shared."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    questions = {
        ("config", "--path", "core.excludesFile"): usual,
        ("rev-parse", "--git-path", "info/exclude"): Path(".git/info/exclude"),
    }

    def answer(question: tuple[str, ...]) -> str:
        if not shutil.which("git"):
            return ""
        asked = subprocess.run(["git", *question], cwd=repository, capture_output=True)
        return os.fsdecode(asked.stdout).strip()

    return [repository / (answer(each) or default) for each, default in questions.items()]


class Project:
    """The user's code folders, with the git repositories that hold them.

    `spec_folder` is a real path, with no link in it. `left_out` has each path that
    `files` has passed over, with the reason.
    """

    def __init__(self, spec_folder: Path, code_folders: Collection[Path]) -> None:
        self._spec_folder, self._code_folders = spec_folder, sorted(code_folders)
        folders = [spec_folder, *code_folders]
        roots = {_repository(each) or each for each in folders}
        self._roots = sorted(r for r in roots if not any(o in r.parents for o in roots))
        self._ignore_files: dict[Path, tuple[list[_IgnoreFile], list[_IgnoreFile]]] = {}
        self.left_out: dict[Path, str] = {}

    def files(self) -> Iterator[Path]:
        """The wanted files in the code folders and all below them."""
        for folder in filter(Path.is_dir, self._code_folders):
            yield from self._walk(folder, self._is_in_ignored_folder(folder))

    def _walk(self, folder: Path, is_ignored_by_git: bool) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            if reason := self._why_left_out(path, is_ignored_by_git) or self._link_fault(path):
                self.left_out[path] = reason
            elif path.is_dir():
                yield from self._walk(path, is_ignored_by_git)
            elif path.is_file():
                yield path

    def _why_left_out(self, path: Path, is_ignored_by_git: bool) -> str | None:
        """By its own name, where its folder is wanted. Our ignore file outranks git's."""
        marks = (path / mark for mark in _SKIPPED_FOLDER_MARKS if path.is_dir())
        if _NEVER_UPLOADED.match_file(path.name) or any(map(os.path.exists, marks)):
            return AS_USUAL
        ours, gits = self._ignore_files_of(path.parent)
        if (verdict := _verdict(path, ours)) is not None:
            return BY_OUR_FILE if verdict else None
        return BY_GIT if is_ignored_by_git or _verdict(path, gits) else None

    def _is_in_ignored_folder(self, folder: Path) -> bool:
        """Whether git ignores this folder, or one above it."""
        above = (each for each in (folder, *folder.parents) if self._is_below_a_root(each))
        return any(_verdict(each, self._ignore_files_of(each.parent)[1]) for each in above)

    def _is_below_a_root(self, path: Path) -> bool:
        return any(root in path.parents for root in self._roots)

    def _ignore_files_of(self, folder: Path) -> tuple[list[_IgnoreFile], list[_IgnoreFile]]:
        """Ours and git's that apply within a folder, the nearest last."""
        if folder not in self._ignore_files:
            ours, gits = list[_IgnoreFile](), list[_IgnoreFile]()
            if self._is_below_a_root(folder):
                ours, gits = self._ignore_files_of(folder.parent)
            if (folder / ".git").exists():
                gits = [_IgnoreFile(path, folder) for path in _gits_other_files(folder)]
            if folder in self._code_folders and not folder.is_relative_to(self._spec_folder):
                ours = [*ours, _IgnoreFile(self._spec_folder / IGNORE_FILE, folder)]
            self._ignore_files[folder] = (
                [*ours, _IgnoreFile(folder / IGNORE_FILE, folder)],
                [*gits, _IgnoreFile(folder / _GITS, folder)],
            )
        return self._ignore_files[folder]

    def _link_fault(self, path: Path) -> str | None:
        """A file that is reached through a link goes only if it could go by its real path."""
        real = Path(os.path.realpath(path))
        if real == path:
            return None
        steps = [each for each in (real, *real.parents) if self._is_below_a_root(each)]
        is_wanted = steps and not any(self._why_left_out(each, False) for each in steps)
        return None if is_wanted and (real.is_file() or not path.is_symlink()) else BY_LINK
