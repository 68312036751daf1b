"""Tells from an env's source text whether it may be a simulator. None of its code is run.

Importing Isaac Lab's code may launch its app, and building any simulator takes a part of a card.
So whatever might be one is first built in a process of its own.
"""

import ast
import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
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
    if not file or not _takes_count(tree := _parsed(file), name):
        return Sources()
    return _with_imports(file, _part_for(tree, name), folders, env)


def _of_object(maker: Any, env: RunEnv) -> Sources:
    """A notebook's class has no file, but its module shows what has been imported."""
    module = inspect.getmodule(getattr(maker, "func", maker))
    if not module or _COUNT not in parameters_of(maker) or module.__name__.startswith("gymnasium."):
        return Sources()
    if file := getattr(module, "__file__", None):
        tree = _part_for(_parsed(Path(file)), getattr(maker, "__qualname__", ""))
        return _with_imports(Path(file), tree, [env.folder], env)
    held = (each.__name__ for each in vars(module).values() if inspect.ismodule(each))
    return Sources((), frozenset(name.partition(".")[0] for name in held))


def _with_imports(first: Path, tree: ast.Module, folders: Sequence[Path], env: RunEnv) -> Sources:
    files = [first]
    names = {"torch" for wrapper in env.wrappers if wrapper.use.endswith("ToTorch")}
    for file in files:  # It grows meanwhile.
        for name, level in _imports(tree if file is first else _parsed(file)):
            places = file.parents[level - 1 : level] if level else folders
            if not level:
                names.add(name.partition(".")[0])
            if name.startswith("packtune") or len(files) == _MOST_FILES:
                continue
            if (found := _file_of(name, places)) and found not in files:
                files.append(found)
    return Sources(tuple(files), frozenset(names))


def _parsed(file: Path) -> ast.Module:
    """An empty module if the file is faulty, since importing it will say why."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        return ast.parse(file.read_bytes())
    return ast.Module([], [])


def _file_of(module: str, folders: Sequence[Path | str]) -> Path | None:
    """Find a module's source in these folders, without importing its packages."""
    places, origin = list(map(str, folders)), None
    for part in module.split("."):
        if not part or not (found := PathFinder.find_spec(part, places)):
            return None
        origin, folder = found.origin, next((p for p in places if Path(p, part).is_dir()), None)
        places = [str(Path(folder, part))] if folder else []
    return Path(origin) if origin and origin.endswith(".py") else None


def _imports(tree: ast.Module) -> Iterator[tuple[str, int]]:
    """Each module that a file may import, with the number of dots before its name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((each.name, 0) for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            within = (f"{node.module or ''}.{each.name}".lstrip(".") for each in node.names)
            yield from ((name, node.level) for name in filter(None, [node.module, *within]))


def _part_for(tree: ast.Module, name: str) -> ast.Module:
    """The statements of a file that a class or function may depend on, and any import of an app.

    A file may import torch only for a model, beside an env that is written in numpy.
    """
    needed, kept, rest = {name, "*", *_APPS}, list[ast.stmt](), list(tree.body)
    if not any(name in _bound_by(each) for each in rest):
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
