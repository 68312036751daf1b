"""Loads a user's class or function from `file.py:name` or `package.module:name`."""

import contextlib
import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from packtune.errors import BadInput, error_and_place, suggestion
from packtune.jax_process import jax_on_cpu
from packtune.output import current, redirected
from packtune.process_state import environment
from packtune.ray_compat import set_auto_init

MODULE_PREFIX = "packtune_user_"
POLICY_FILE = "policy.safetensors"
"""The name of an exported policy's file. One that a run plays against counts as the user's code."""

_loaded: dict[tuple[Path, int], ModuleType] = {}
_own_names: set[str] = set()
loaded_versions: dict[Path, str] = {}
"""The hash that each of the user's files had when it was last run, by its full path."""
code_folders: set[Path] = set()
"""The folders of the user's files that have been run."""
imported_by: dict[str, set[str]] = {}
"""For each file or module that a reference has named, the modules that came in with it."""
_RAY_STARTS_IMPLICITLY = os.environ.get("RAY_ENABLE_AUTO_CONNECT") != "0"


@contextlib.contextmanager
def trying_user_code() -> Iterator[None]:
    """Guard a block that runs a user's code outside a trial, to validate or inspect it.

    What it prints goes to standard error, since standard output may be a command's data. A Ray call
    raises where no Ray runs; otherwise it would start a default Ray, which is not private. JAX
    computes on the CPU, since the cards are the trials'.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(redirected("stdout", current("stderr")))
        undo.enter_context(environment({"RAY_ENABLE_AUTO_CONNECT": "0"}))
        undo.callback(set_auto_init, _RAY_STARTS_IMPLICITLY)
        set_auto_init(False)
        undo.enter_context(jax_on_cpu())
        yield


def file_hash(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:12]


def file_part(reference: str) -> str | None:
    """The path in a reference such as `envs/maze.py:Maze`, as it was written."""
    where = reference.rpartition(":")[0]
    return where if where.endswith(".py") else None


def code_file(reference: str, folder: Path) -> Path | None:
    """The file that a reference names, if it names a file."""
    where = file_part(reference)
    return folder / Path(where).expanduser() if where else None


def import_folders(reference: str, folder: Path) -> list[Path]:
    """The folders in which a reference's imports are looked for first."""
    path = code_file(reference, folder)
    return [path.parent] if path else [folder, Path.cwd()]


def load_module(reference: str, folder: Path) -> ModuleType:
    """Import the module that a reference names. Raises BadInput where that fails.

    As for a script, modules beside the code come first on the import path.
    """
    path, where = code_file(reference, folder), reference.rpartition(":")[0]
    if not where:
        raise BadInput(f"expected file.py:name or package.module:name; found '{reference}'")
    if path and not path.is_file():
        files = [file.name for file in path.parent.glob("*.py")]
        hint = f"; {suggestion(path.name, files)}" if files else ""
        raise BadInput(f"there is no file {path}{hint}")
    # Always to the front, since another sweep of this program may have modules of the same names.
    first = list(dict.fromkeys(map(str, import_folders(reference, folder))))
    sys.path[:] = first + [place for place in sys.path if place not in first]
    before = set(sys.modules)
    try:
        module = _run_file(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {where} raised {error_and_place(error)}") from error
    imported_by.setdefault(where, {module.__name__}).update(sys.modules.keys() - before)
    return module


def load_attribute(reference: str, folder: Path, objects: Mapping[str, Any] | None = None) -> Any:
    """Load the class or function that a reference names. Raises BadInput where that fails.

    `objects` are those that a program gave in its spec, by the references that stand for them.
    """
    if objects and reference in objects:
        return objects[reference]
    module, name = load_module(reference, folder), reference.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        where = reference.rpartition(":")[0]
        raise BadInput(f"{where} has no class or function '{name}'; {suggestion(name, names)}")
    return getattr(module, name)


def reference_to(loaded: Any) -> str:
    """Give a class a `module:name` reference, even a local one. It holds in this process only."""
    globals()[name := f"held_{id(loaded)}"] = loaded
    return f"{__name__}:{name}"


def keep_own_name(reference: str) -> None:
    """Have `train.py` imported as `train`, and not under our prefix, if that name is free.

    What it defines is then pickled by a name that any program which can import the file knows.
    """
    stem = Path(file_part(reference) or "").stem
    if stem.isidentifier() and stem not in sys.modules and stem not in sys.stdlib_module_names:
        _own_names.add(stem)


def _run_file(path: Path) -> ModuleType:
    """Import a file as a module, once for each modification time.

    The module's name leaves out its folder, so that a pickled env opens after a move, and has a
    prefix, so that a file called analysis.py or random.py hides nothing.
    """
    name, version = MODULE_PREFIX + path.stem, (path.resolve(), path.stat().st_mtime_ns)
    own_name = path.stem if path.stem in _own_names else name
    if version not in _loaded:
        spec = importlib.util.spec_from_file_location(own_name, path)
        assert spec is not None
        assert spec.loader is not None
        loaded_versions[version[0]] = file_hash(path)
        code_folders.add(path.parent.absolute())
        sys.modules[name] = sys.modules[own_name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _loaded[version] = module
    sys.modules[name] = _loaded[version]
    return _loaded[version]
