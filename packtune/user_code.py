"""Loads a user's class or function from `file.py:name` or `package.module:name`."""

import contextlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from packtune.errors import BadInput, describe_error, suggestion
from packtune.process import environment
from packtune.ray_compat import set_auto_init

_loaded: dict[tuple[Path, int], ModuleType] = {}
_RAY_STARTS_IMPLICITLY = os.environ.get("RAY_ENABLE_AUTO_CONNECT") != "0"


@contextlib.contextmanager
def trying_user_code() -> Iterator[None]:
    """Guard a block that runs a user's code outside a trial, to validate or inspect it.

    What it prints goes to standard error, since standard output may be a command's data. A Ray call
    raises where no Ray runs; otherwise it would start a default Ray, which is not private.
    """
    with contextlib.ExitStack() as undo:
        undo.enter_context(contextlib.redirect_stdout(sys.stderr))
        undo.enter_context(environment({"RAY_ENABLE_AUTO_CONNECT": "0"}))
        undo.callback(set_auto_init, _RAY_STARTS_IMPLICITLY)
        set_auto_init(False)
        yield


def code_file(reference: str, folder: Path) -> Path | None:
    """The file that a reference names, if it names a file."""
    where = reference.rpartition(":")[0]
    return folder / Path(where).expanduser() if where.endswith(".py") else None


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
    for place in [path.parent] if path else [Path.cwd(), folder]:
        if str(place) not in sys.path:
            sys.path.insert(0, str(place))
    try:
        return _run_file(path) if path else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        raise BadInput(f"importing {where} raised {describe_error(error)}") from error


def load_attribute(reference: str, folder: Path) -> Any:
    """Load the class or function that a reference names. Raises BadInput where that fails."""
    module, name = load_module(reference, folder), reference.rpartition(":")[2]
    if not callable(getattr(module, name, None)):
        names = [key for key, value in vars(module).items() if callable(value)]
        where = reference.rpartition(":")[0]
        raise BadInput(f"{where} has no class or function '{name}'; {suggestion(name, names)}")
    return getattr(module, name)


def _run_file(path: Path) -> ModuleType:
    """Import a file as a module, once for each modification time.

    The module's name leaves out its folder, so that a pickled env opens after a move, and has a
    prefix, so that a file called analysis.py or random.py hides nothing.
    """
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
