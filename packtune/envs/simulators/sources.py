"""Tells from an env's source text whether it may be a simulator. None of its code is run.

Importing Isaac Lab's code may launch its app, and building any simulator takes a part of a card.
So whatever might be one is first built in a process of its own.
"""

import ast
import contextlib
import functools
import inspect
import sys
import warnings
from collections.abc import Collection, Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any, NamedTuple

from packtune import user_code
from packtune.envs.building.builder import entry_point_of
from packtune.envs.building.keywords import parameters_of
from packtune.search_spaces.configs import RunEnv

_APPS = {"isaaclab", "isaaclab_tasks", "isaacsim", "isaacgym", "omni"}
ARRAY_LIBRARIES = {"torch", "jax", "warp", "cupy", "mani_skill", "genesis", *_APPS}
_OF_AGENTS = {"vmas", "pettingzoo"}
_KNOWN = {"gymnasium", "numpy", "packtune", "scipy", *sys.stdlib_module_names}
_KNOWN |= ARRAY_LIBRARIES | _OF_AGENTS
_COUNT, _MOST_FILES = "num_envs", 50


class Sources(NamedTuple):
    """The files of an env that takes `num_envs`, and the packages that they import."""

    files: tuple[Path, ...] = ()
    imports: frozenset[str] = frozenset()

    @property
    def has_app(self) -> bool:
        return bool(self.imports & _APPS)

    @property
    def may_be_simulator(self) -> bool:
        return bool(self.imports & ARRAY_LIBRARIES) and not self.imports & _OF_AGENTS


def sources_of(env: RunEnv) -> Sources:
    """Read the file that defines an env, and those of the user's that it imports."""
    maker = env.objects.get(env.reference) or env.reference
    maker = entry_point_of(env.registered) if env.registered else maker
    if not isinstance(maker, str):
        return _of_object(maker, env)
    where, _, name = maker.rpartition(":")
    if not where or where.startswith(("gymnasium.", "packtune.")):
        return Sources()
    folders = user_code.import_folders(maker, env.folder)
    file = user_code.code_file(maker, env.folder) or _file_of(where, [*folders, *sys.path])
    if not file or not _takes_count(_parsed(file), name):
        return Sources()
    return _with_imports(file, [name], folders, env)


def _of_object(maker: Any, env: RunEnv) -> Sources:
    """A notebook's class has no file, but its module shows what has been imported."""
    module = inspect.getmodule(getattr(maker, "func", maker))
    if not module or _COUNT not in parameters_of(maker) or module.__name__.startswith("gymnasium."):
        return Sources()
    if file := getattr(module, "__file__", None):
        code = getattr(maker, "__code__", None)
        is_lambda = code and code.co_name == "<lambda>"
        outermost = getattr(maker, "__qualname__", "").partition(".")[0]
        names = code.co_names if code and is_lambda else [outermost]
        return _with_imports(Path(file), names, [env.folder], env)
    held = (each.__name__ for each in vars(module).values() if inspect.ismodule(each))
    return Sources((), frozenset(name.partition(".")[0] for name in held))


def _with_imports(
    first: Path, names: Collection[str], folders: Sequence[Path], env: RunEnv
) -> Sources:
    """Follow these names of a file through what they import. With no names, all of it counts.

    So it does if they need a package that cannot be found, since that may be the simulator.
    """
    packages = {"torch" for wrapper in env.wrappers if wrapper.use.endswith("ToTorch")}
    parts, roots = [(first, frozenset(names))], [*map(str, folders), *sys.path]
    for file, wanted in parts:  # It grows meanwhile.
        for module, level, imported in _imports(_part_for(_parsed(file), wanted)):
            package = "" if level else module.partition(".")[0]
            packages.add(package)
            if package in _KNOWN or len(parts) == _MOST_FILES:
                continue
            found = _file_of(module, file.parents[level - 1 : level] if level else roots)
            part = (found, imported) if found else (first, frozenset[str]())
            is_lost = file == first and package and not _file_of(package, roots)
            if (found or is_lost) and part not in parts:
                parts.append(part)
    return Sources(tuple(dict.fromkeys(file for file, _ in parts)), frozenset(packages))


def _parsed(file: Path) -> ast.Module:
    """An empty module if the file is faulty, since importing it will say why."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return _tree_of(file.read_bytes())
    return ast.Module([], [])


@functools.lru_cache(_MOST_FILES)
def _tree_of(source: bytes) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(source)


def _file_of(module: str, folders: Sequence[Path | str]) -> Path | None:
    """Find a module's source in these folders, without importing its packages."""
    places, origin = list(map(str, folders)), None
    for part in module.split("."):
        if not part or not (found := PathFinder.find_spec(part, places)):
            return None
        origin, folder = found.origin, next((p for p in places if Path(p, part).is_dir()), None)
        places = [str(Path(folder, part))] if folder else []
    return Path(origin) if origin and origin.endswith(".py") else None


def _imports(tree: ast.Module) -> Iterator[tuple[str, int, frozenset[str]]]:
    """Each module that a file may import, the dots before it, and the names taken from it."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.name, 0, frozenset()) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            module, names = node.module or "", frozenset(each.name for each in node.names)
            yield module, node.level, names
            yield from ((f"{module}.{n}".lstrip("."), node.level, frozenset()) for n in names)


def _part_for(tree: ast.Module, names: frozenset[str]) -> ast.Module:
    """The statements of a file that these names may depend on, and any import of an app.

    A file may import torch only for a model, beside an env that is written in numpy.
    """
    needed, kept, rest = {*names, "*", *_APPS}, list[ast.stmt](), list(tree.body)
    if "*" in names or not any(names & _bound_by(each) for each in rest):
        return tree
    while found := [each for each in rest if needed & _bound_by(each)]:
        kept, rest = kept + found, [each for each in rest if each not in found]
        needed |= {x.id for each in found for x in ast.walk(each) if isinstance(x, ast.Name)}
    return ast.Module(kept, [])


def _bound_by(statement: ast.stmt) -> set[str]:
    """The global names that a statement sets, and the packages that it imports from."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.alias):
            names |= {node.asname or "", node.name.partition(".")[0]}
        elif isinstance(node, ast.ImportFrom):
            names.add((node.module or "").partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
    return names - {""}


def _takes_count(tree: ast.Module, name: str) -> bool:
    """Whether a class or function takes `num_envs`. If it is defined elsewhere, that is a guess."""
    kinds = ast.FunctionDef, ast.ClassDef
    defined = {each.name: each for each in tree.body if isinstance(each, kinds)}
    if not (node := defined.pop(name, None)):
        return _COUNT in ast.dump(tree)
    pending: list[ast.AST] = [node]
    for each in pending:
        if any(isinstance(part, ast.arg) and part.arg == _COUNT for part in ast.walk(each)):
            return True
        for base in map(ast.unparse, getattr(each, "bases", ())):
            if base in defined:
                pending.append(defined.pop(base))
            elif base.endswith(("VectorEnv", "RLEnv")):
                return True
    return False
