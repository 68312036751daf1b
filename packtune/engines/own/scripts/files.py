"""Finds a script's source files: those that its command names, and those that it imports."""

import os
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

from packtune.engines.own.variables import search_path
from packtune.errors import suggestion
from packtune.provenance.code_hashes import import_root
from packtune.search_spaces.schema.commands import file_beside, placeholders
from packtune.search_spaces.schema.sections import Script

# Any other file that a command names may be one that it writes.
CODE_SUFFIXES = (".py", ".sh", ".yaml", ".yml", ".toml", ".gin")
_MOST_SEARCHED = 500
_IMPORT = re.compile(r"(?m)^\s*(?:from +([\w.]+) +)?import +(\([^)]*\)|[\w., ]+)")
_NAMED_IN_SHELL = re.compile(r"-m +([\w.]+)|([\w./-]+\.(?:py|sh))\b")


def runs_module_in(script: Script, folder: Path) -> bool:
    """Whether the command is `python -m` of a module in `folder`, and so must start from there."""
    _, has_module, module = script.title.partition(" -m ")
    path = folder / module.replace(".", "/")
    return bool(has_module) and any(map(os.path.isfile, (f"{path}.py", f"{path}/__main__.py")))


class ScriptFiles:
    """Resolves the file names in a script's command, relative to `folder`, which is the spec's.

    With `script.cwd`, `root` is the folder that is mirrored into each run's own.
    """

    def __init__(self, script: Script, folder: Path) -> None:
        self._command, self.folder, self._began = script.command, folder.absolute(), time.time()
        self.cwd = self.root = None
        if script.cwd:
            self.cwd = Path(os.path.normpath(self.folder / os.path.expanduser(script.cwd)))
            self.root = self.folder if self.cwd.is_relative_to(self.folder) else self.cwd
        self.homes = list(dict.fromkeys(filter(None, [self.cwd, self.folder])))
        """The folders in which a relative name is looked for."""

    def find(self, argument: str) -> tuple[str, Path] | None:
        """Find the file that an argument names, also after an `=`. Returns its name and home."""
        found = ((file_beside(argument, home), home) for home in self.homes)
        return next(((name, home) for name, home in found if name), None)

    def name_of(self, path: Path) -> str:
        """The name of a file in a run's record: relative if possible, so the project can move."""
        is_near = any(Path(os.path.normpath(path)).is_relative_to(each) for each in self.homes)
        return os.path.relpath(path, self.folder) if is_near else str(path)

    def original(self, module: str, path: Path, run_folder: Path) -> Path | None:
        """Map an imported file to the user's source file. None if installed or generated."""
        for folder in (run_folder, run_folder.resolve()):
            if path.is_relative_to(folder):
                source = self.root and self.root / path.relative_to(folder)
                return source if source and source.is_file() else None
        for home in self.homes:
            for folder in (home, home.resolve()):
                if path.is_relative_to(folder) and import_root(module, path, folder):
                    return home / path.relative_to(folder)
        is_old = path.is_file() and path.stat().st_mtime < self._began
        is_cached = any(part.startswith(".") for part in path.parts)
        return path if is_old and not is_cached and import_root(module, path) else None

    def faults(self) -> Iterator[str]:
        """Yield an error if the command's program or script file is missing.

        An absolute path is not checked, since it may exist only on a cluster's nodes.
        """
        program, script, *_ = (
            "" if placeholders([each]) or os.path.isabs(each) else each
            for each in (*self._command, "")
        )
        if program and not shutil.which(program, path=search_path()):
            if not (found := self.find(program)):
                yield f"there is no program '{program}', on the PATH or beside the spec"
            elif not os.access(found[1] / program, os.X_OK):
                yield f"{program} is not executable; put its interpreter first, such as python"
        if script.endswith((".py", ".sh")) and "=" not in script and not self.find(script):
            path = self.homes[0] / script
            files = [file.name for file in path.parent.glob(f"*{path.suffix}")]
            yield f"there is no file {path}" + (
                f"; {suggestion(path.name, files)}" if files else ""
            )

    @cached_property
    def may_use_wandb(self) -> bool:
        return self._has(re.compile("wandb", re.IGNORECASE))

    def mentions(self, word: str) -> bool:
        return self._has(re.compile(rf"(?<!\w){re.escape(word)}(?!\w)"))

    def _has(self, pattern: re.Pattern[str]) -> bool:
        """Search the command, the files that it names and their imports for a pattern, as text."""
        line = " ".join(self._command)
        named = (found for each in self._command[:1] if (found := self.find(each)))
        files = [*(home / name for name, home in named), *self._named_in(line, self.homes)]
        for path in files:
            text = path.read_bytes()[: 2**20].decode(errors="replace")
            if pattern.search(text):
                return True
            if len(files) < _MOST_SEARCHED:
                further = dict.fromkeys(self._named_in(text, [path.parent, *self.homes]))
                files += [each for each in further if each not in files]
        return bool(pattern.search(line))

    def _named_in(self, text: str, folders: Sequence[Path]) -> Iterator[Path]:
        names: list[str] = []
        modules: list[str] = []
        for module, file in _NAMED_IN_SHELL.findall(text):
            (modules if module else names).append(module or file)
        for package, listed in _IMPORT.findall(text):
            modules += [package, *(f"{package}.{each}" for each in re.findall(r"[\w.]+", listed))]
        for stem in filter(None, (each.strip(".").replace(".", "/") for each in modules)):
            names += [f"{stem}.py", f"{stem}/__init__.py", f"{stem}/__main__.py"]
        paths = (os.path.normpath(folder / name) for folder in folders for name in names)
        return map(Path, filter(os.path.isfile, paths))
