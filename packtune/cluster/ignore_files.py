"""Finds the files of a project that may go to a cluster, and says why the others may not."""

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from packtune.errors import BadInput
from packtune.store.files.layout import MANIFEST, MANIFEST_COPY

IGNORE_FILE, _GITS = ".packtuneignore", ".gitignore"
# No ignore file brings these back, since hidden files often hold secrets.
_NEVER_UPLOADED = GitIgnoreSpec.from_lines(
    [".*", "__pycache__", "node_modules", "*.pyc", "*.egg-info"]
)
_OUTPUT_FOLDERS = ("results", "wandb", "mlruns")

AS_USUAL = "it is hidden, a result or a cache"
BY_GIT = "git ignores it"
BY_OUR_FILE = f"a {IGNORE_FILE} lists it"
BY_LINK = "it is a link to a folder, or to a file that is left out or lies outside the project"


def _is_never_uploaded(path: Path) -> bool:
    def holds(*names: str) -> bool:
        return any(os.path.exists(path / name) for name in names)

    is_output = path.name in _OUTPUT_FOLDERS and path.is_dir() and not holds("__init__.py")
    is_sweep = holds(MANIFEST) and holds(MANIFEST_COPY, "runs")
    is_environment = holds("pyvenv.cfg", "conda-meta")
    return _NEVER_UPLOADED.match_file(path.name) or is_output or is_sweep or is_environment


class _IgnoreFile:
    """The patterns of the file at `path`, matched against paths relative to `base`.

    A line of git's own files that is no pattern is passed over, as git does.
    """

    def __init__(self, path: Path, base: Path) -> None:
        self._base, is_ours = base, path.name == IGNORE_FILE
        self._patterns: list[tuple[Any, bool]] = []
        try:
            errors = "strict" if is_ours else "surrogateescape"
            for line in path.read_text("utf-8-sig", errors).splitlines() if path.is_file() else ():
                # pathspec follows git only for files, so a folder is matched as if it were a file.
                as_file, for_folders = re.subn(r"/\s*$", "", line)
                with contextlib.suppress(*(() if is_ours else (ValueError,))):
                    for pattern in GitIgnoreSpec.from_lines([as_file]).patterns:
                        self._patterns.append((pattern, bool(for_folders)))
        except ValueError as error:
            raise BadInput(f"{path}: expected .gitignore patterns in UTF-8; {error}") from None

    def verdict(self, path: Path) -> bool | None:
        """Whether `path` itself is ignored, or None if no pattern matches it."""
        name = str(path.relative_to(self._base))
        for pattern, for_folders in reversed(self._patterns):
            found = pattern.match_file(name)
            # pathspec has this group where it is a folder above the path that matches.
            is_its_own = found and not found.match.groupdict().get("ps_d")
            if is_its_own and (path.is_dir() or not for_folders):
                return bool(pattern.include)
        return None


def _verdict(path: Path, ignore_files: list[_IgnoreFile]) -> bool | None:
    """As in git, the nearest file with a matching pattern decides."""
    verdicts = (each.verdict(path) for each in reversed(ignore_files))
    return next((each for each in verdicts if each is not None), None)


def _repository(folder: Path) -> Path | None:
    return next((each for each in (folder, *folder.parents) if (each / ".git").exists()), None)


def _ask_git(repository: Path, *question: str) -> str:
    """The output of a git command. Empty where it fails, or git is not installed."""
    if not shutil.which("git"):
        return ""
    asked = subprocess.run(["git", *question], cwd=repository, capture_output=True)
    return os.fsdecode(asked.stdout).strip()


def _gits_other_files(repository: Path) -> list[Path]:
    """Git's ignore files outside the working tree: the user's global one, and info/exclude."""
    usual = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config", "git", "ignore")
    users = _ask_git(repository, "config", "--path", "core.excludesFile") or usual
    own = _ask_git(repository, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    return [repository / users, repository / own]


class Project:
    """Lists what to upload from the user's code folders, by git's ignore files and ours.

    `spec_folder` must hold no link. `left_out` has each path that `files` skipped, with the reason.
    """

    def __init__(self, spec_folder: Path, code_folders: Collection[Path]) -> None:
        self._spec_folder, self._code_folders = spec_folder, sorted(code_folders)
        folders = [spec_folder, *code_folders]
        roots = {_repository(each) or each for each in folders}
        self._roots = sorted(r for r in roots if not any(o in r.parents for o in roots))
        self._ignore_files: dict[Path, tuple[list[_IgnoreFile], list[_IgnoreFile]]] = {}
        self._tracked: set[Path] = set()
        """What git tracks though a pattern matches it, with the folders above that."""
        self.left_out: dict[Path, str] = {}

    def files(self) -> Iterator[Path]:
        """The wanted files in the code folders and all below them."""
        for folder in filter(Path.is_dir, self._code_folders):
            yield from self._walk(folder, self._ignored_from_above(folder))

    def _walk(self, folder: Path, inherited: str | None) -> Iterator[Path]:
        for path in sorted(folder.iterdir()):
            ignored = self._why_ignored(path, inherited)
            if reason := self._why_left_out(path, ignored) or self._link_fault(path):
                self.left_out[path] = reason
            elif path.is_dir():
                yield from self._walk(path, ignored)
            elif path.is_file():
                yield path

    def _why_ignored(self, path: Path, inherited: str | None) -> str | None:
        """Which ignore files exclude a path, given its folder's answer. Ours outrank git's."""
        ours, gits = self._ignore_files_of(path.parent)
        if (verdict := _verdict(path, ours)) is not None:
            return BY_OUR_FILE if verdict else None
        return inherited or (BY_GIT if _verdict(path, gits) else None)

    def _why_left_out(self, path: Path, ignored: str | None) -> str | None:
        if _is_never_uploaded(path):
            return AS_USUAL
        return None if ignored == BY_GIT and path in self._tracked else ignored

    def _steps_to(self, path: Path) -> list[Path]:
        """The folders on the way from the project's root, and then the path itself."""
        return [each for each in (*path.parents[::-1], path) if self._is_below_a_root(each)]

    def _ignored_from_above(self, path: Path) -> str | None:
        ignored = None
        for step in self._steps_to(path):
            ignored = self._why_ignored(step, ignored)
        return ignored

    def _is_below_a_root(self, path: Path) -> bool:
        return any(root in path.parents for root in self._roots)

    def _ignore_files_of(self, folder: Path) -> tuple[list[_IgnoreFile], list[_IgnoreFile]]:
        """Our ignore files and git's that apply within a folder, each with the nearest last."""
        if folder not in self._ignore_files:
            ours, gits = list[_IgnoreFile](), list[_IgnoreFile]()
            if self._is_below_a_root(folder):
                ours, gits = self._ignore_files_of(folder.parent)
            if (folder / ".git").exists():
                gits = [_IgnoreFile(path, folder) for path in _gits_other_files(folder)]
                listed = _ask_git(folder, "ls-files", "-z", "-ci", "--exclude-standard")
                for name in filter(None, listed.split("\0")):
                    self._tracked.update((folder / name, *(folder / name).parents))
            if folder in self._code_folders and not folder.is_relative_to(self._spec_folder):
                ours = [*ours, _IgnoreFile(self._spec_folder / IGNORE_FILE, folder)]
            self._ignore_files[folder] = (
                [*ours, _IgnoreFile(folder / IGNORE_FILE, folder)],
                [*gits, _IgnoreFile(folder / _GITS, folder)],
            )
        return self._ignore_files[folder]

    def _link_fault(self, path: Path) -> str | None:
        """Why a link is left out, if it is. It goes only if its target is a file that would go."""
        real = Path(os.path.realpath(path))
        if real == path:
            return None
        steps = self._steps_to(real)
        reasons = (self._why_left_out(each, self._ignored_from_above(each)) for each in steps)
        is_wanted = steps and not any(reasons)
        return None if is_wanted and (real.is_file() or not path.is_symlink()) else BY_LINK
