"""Loads a user's class or function from `file.py:name` or `package.module:name`."""

import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from packtune.errors import BadInput, cause, nearest

_loaded: dict[tuple[Path, int], ModuleType] = {}


def code_file(reference: str, folder: Path) -> Path | None:
    """The file that a reference names, if it names a file."""
    where = reference.rpartition(":")[0]
    return folder / Path(where).expanduser() if where.endswith(".py") else None


def load_module(reference: str, folder: Path) -> ModuleType:
    """As for a script, modules beside the code come first on the import path."""
    path, where = code_file(reference, folder), reference.rpartition(":")[0]
    if not where:
        raise BadInput(f"expected file.py:name or package.module:name; found '{reference}'")
    if path and not path.is_file():
        files = [file.name for file in path.parent.glob("*.py")]
        hint = f"; {nearest(path.name, files)}" if files else ""
        raise BadInput(f"there is no file {path}{hint}")
    for place in [path.parent] if path else [Path.cwd(), folder]:
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    try:
        return _run_file(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {where} raised {cause(error)}") from error


def load_attribute(reference: str, folder: Path) -> Any:
    module, name = load_module(reference, folder), reference.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        where = reference.rpartition(":")[0]
        raise BadInput(f"{where} has no class or function '{name}'; {nearest(name, names)}")
    return getattr(module, name)


def _run_file(path: Path) -> ModuleType:
    """The module's name leaves out its folder, so that a pickled env opens after a move, and has
    a prefix, so that a file called analysis.py or random.py hides nothing."""
    name, version = f"packtune_user_{path.stem}", (path.resolve(), path.stat().st_mtime_ns)
    if version not in _loaded:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        _loaded[version] = module
    sys.modules[name] = _loaded[version]
    return _loaded[version]
