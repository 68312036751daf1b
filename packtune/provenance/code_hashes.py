"""Hashes the user's own code, so that runs of different code are never mixed unnoticed.

A module is the user's unless it belongs to Python, to packtune or to an installed package. A file
goes by the name under which it is imported, such as `physics/wind.py`, so its folder may move.
"""

import contextlib
import functools
import importlib.util
import inspect
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from packtune import user_code

GONE = "none"
"""The version of a file that no longer exists."""

_OUR_FOLDER = Path(__file__).parents[2]
OUR_PACKAGES = ("packtune", "sweeps", "search_spaces", "resources", "analysis")
_PYTHONS_FOLDERS = {Path(sysconfig.get_path(name)) for name in ("stdlib", "platstdlib")}
# The last two also keep modules that they generate, outside their own folders.
_NEVER_THE_USERS = ("__main__", "__mp_main__", "sitecustomize", "usercustomize", "ray", "torch")
GENERATED = re.compile(
    r"(\w\w/c[a-z2-7]{51}|cuda_utils|hip_utils|__triton_launcher)\.([\w-]+\.)?so"
)
"""The names of the files that torch's compiler and Triton build, and load from their caches."""


class _File(NamedTuple):
    name: str
    path: Path
    version: str


_examined: dict[str, tuple[Any, _File | None]] = {}
# A trial asks often, and there are thousands of modules: all of them then, and the user's.
_latest: tuple[dict[str, Any], dict[str, _File]] = {}, {}


@functools.cache
def _holds_installed_packages(folder: Path) -> bool:
    return (
        folder in _PYTHONS_FOLDERS
        or folder.parent in _PYTHONS_FOLDERS
        or bool({"site-packages", "dist-packages"} & set(folder.parts))
        or any(folder.glob("*.dist-info"))
    )


def import_root(name: str, path: Path, home: Path | None = None) -> Path | None:
    """The folder from which a module was imported, if the module is the user's.

    `home` is known to be a folder of the user's code, even if packages are installed in it.
    """
    depth = name.count(".") + (path.stem == "__init__")
    if "site-packages" in str(path) or depth >= len(path.parents):
        return None
    root = path.parents[depth]
    if root == _OUR_FOLDER and name.partition(".")[0] in OUR_PACKAGES:
        return None
    is_known = root == home or root in user_code.code_folders
    return root if is_known or not _holds_installed_packages(root) else None


def _users_file(name: str, module: Any) -> _File | None:
    package = name.partition(".")[0]
    if package in _NEVER_THE_USERS or package in sys.stdlib_module_names:
        return None
    # Plain getattr would make a lazy module load.
    file = inspect.getattr_static(module, "__file__", None)
    if not isinstance(file, str) or name.startswith(user_code.MODULE_PREFIX):
        return None
    if not (root := import_root(name, path := Path(file))):
        return None
    if GENERATED.fullmatch(file := str(path.relative_to(root))):
        return None
    try:
        return _File(file, path, user_code.file_hash(path))
    except OSError:
        return None


def users_modules() -> dict[str, _File]:
    """The user's modules in this process. Each is hashed when it is first seen, and never again."""
    global _latest
    if (modules := sys.modules.copy()) != _latest[0]:
        found = {}
        for name, module in modules.items():
            if name not in _examined or _examined[name][0] is not module:
                _examined[name] = module, _users_file(name, module)
            if file := _examined[name][1]:
                found[name] = file
        _latest = modules, found
    return dict(_latest[1])


@dataclass(frozen=True)
class UserCode:
    """Hashes the user's files behind references such as `env.py:Maze`, to notice edits.

    `folder` is the spec's. `known` holds the hashes of code that only the driver has, such as a
    notebook's classes. A reference may also be the path of a policy's file.
    """

    references: Sequence[str]
    folder: Path
    known: Mapping[str, str]

    def _named_files(self) -> dict[str, Path]:
        names = (*map(user_code.file_part, self.references), *self._policies)
        return {name: self.folder / Path(name).expanduser() for name in names if name}

    @property
    def _policies(self) -> list[str]:
        return [each for each in self.references if Path(each).name == user_code.POLICY_FILE]

    @functools.cached_property
    def _policy_versions(self) -> dict[str, str]:
        """A trial reads a policy once, as it starts, so a later change is not its runs'."""
        return self.current(self._policies)

    def imported(self) -> dict[str, str]:
        """The hash of each file that this process has imported, as it was then."""
        found = {file.name: file.version for file in users_modules().values()}
        for name, path in self._named_files().items():
            if version := user_code.loaded_versions.get(path.resolve()):
                found[name] = version
        return dict(sorted({**self.known, **self._policy_versions, **found}.items()))

    def current(self, names: Iterable[str]) -> dict[str, str]:
        """The hash that each of these files has now. One that cannot be found is left out."""
        found, imported = {}, users_modules().values()
        for name in names:
            if name in self.known:
                found[name] = self.known[name]
            elif path := next(filter(Path.is_file, self._places(name, imported)), None):
                found[name] = user_code.file_hash(path)
        return found

    def _places(self, name: str, imported: Iterable[_File]) -> Iterator[Path]:
        if named := self._named_files().get(name):
            yield named
        for reference in self.references:
            yield from (each / name for each in user_code.import_folders(reference, self.folder))
        yield self.folder / name  # A script's command names its files from there.
        yield from (file.path for file in imported if file.name == name)
        yield from (Path(each, name) for each in sys.path)
        # An editable install may be found by a hook, and not through sys.path.
        package, *rest = Path(name).with_suffix("").parts
        with contextlib.suppress(ImportError, ValueError):
            if (found := importlib.util.find_spec(package)) and found.origin:
                yield Path(found.origin).parents[1 if rest else 0] / name


def hashes_of_setup(reference: str, folder: Path) -> dict[str, str]:
    """The hashes of a spec's `setup` and of the modules that came in with it. It must be loaded."""
    modules, where = users_modules(), reference.rpartition(":")[0]
    names = [modules[name].name for name in user_code.imported_by[where] & modules.keys()]
    return UserCode([reference], folder, {}).current(
        filter(None, [user_code.file_part(reference), *names])
    )
