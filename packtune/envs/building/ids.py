"""Finds the Gymnasium entry of an id that nothing has registered yet, or says what to write.

A package is imported only if the spec names it, if it is the family of that id, or if it declares
the id's namespace as an entry point. Any other package is only read, to give a hint.
"""

import contextlib
import importlib.util
import re
import warnings
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from packtune import user_code
from packtune.envs.building.families import Family, family_of, import_variables
from packtune.errors import BadInput, close_name, error_and_place, suggestion
from packtune.process_state import environment

# Gymnasium loaded these by itself until version 1.0, and some packages still count on that.
_ENTRY_POINTS = "gymnasium.envs", "gymnasium.envs.__root__"
_NEEDS_GYMNASIUM = re.compile(r"(?i)gymnasium(?![\w.-])(?!.*extra *==)")


def registered_env(reference: str, folder: Path) -> EnvSpec:
    """The entry for `Id`, `package:Id` or `file.py:Id`. Raises BadInput if there is none."""
    where, _, name = reference.rpartition(":")
    family = family_of(name)
    if family and not where and name not in gym.registry:
        _import_family(family, name)
        where = family.module
    elif where:
        if family and where == family.requirement:
            where = family.module
        with environment(import_variables(where)):
            user_code.load_module(f"{where}:{name}", folder)
    if name not in gym.registry:
        _load_entry_points(where, name)
    if name not in gym.registry:
        raise BadInput(f"unknown env '{name}'; {_hint(name, where, folder)}")
    return gym.registry[name]


def _import_family(family: Family, name: str) -> None:
    """Import the package that registers an id. The spec's folder is not searched for it."""
    if not importlib.util.find_spec(family.module):
        hint = close_name(name, gym.registry) or f"pip install '{family.requirement}'"
        raise BadInput(f"unknown env '{name}', and {family.module} is not installed; {hint}")
    try:
        with environment(import_variables(family.module)):
            importlib.import_module(family.module)
    except Exception as error:
        raise BadInput(f"importing {family.module} raised {error_and_place(error)}") from error


def _load_entry_points(module: str, name: str) -> None:
    """Run the Gymnasium plugins of a module's package or, with none, of the id's namespace."""
    package, namespace = module.partition(".")[0], name.rpartition("/")[0].lower()
    for entry in (each for group in _ENTRY_POINTS for each in metadata.entry_points(group=group)):
        is_of_package = entry.module.partition(".")[0] == package
        if is_of_package if module else entry.name.lower() == namespace:
            try:
                with warnings.catch_warnings(action="ignore"):  # It may have run before.
                    if callable(register := entry.load()):
                        register()
            except Exception as error:
                raise BadInput(f"{entry.value} raised {error_and_place(error)}") from error


def _hint(name: str, where: str, folder: Path) -> str:
    if re.search(r"(NoFrameskip|Deterministic|Easy|Hard)-v\d|procgen", name):
        return "games are named as in ALE/Pong-v5 and Procgen/MinerEasy-v0"
    if where and (family := family_of(name)) and where != family.module:
        return f"write env: {family.module}:{name}"
    if home := next((each for each in _homes_of(name, folder) if each != where), None):
        return f"{home} seems to register it, so write env: {home}:{name}"
    hint = suggestion(name, gym.registry)
    if where or close_name(name, gym.registry):
        return hint
    return f"{hint} (an id that a package registers is written package:{name})"


def _homes_of(name: str, folder: Path) -> Iterator[str]:
    """Files and installed modules that seem to register this id, judged by their text alone."""
    yield from (file.name for file in sorted(folder.glob("*.py")) if _registers(file, name))
    beside = {file.parent.name: file.parent for file in folder.glob("*/__init__.py")}
    for package, root in sorted((_gymnasium_packages() | beside).items()):
        for file in sorted(root.rglob("*.py")) if root.is_dir() else [root]:
            if _registers(file, name):
                parts = file.relative_to(root).with_suffix("").parts if root.is_dir() else ()
                yield ".".join([package, *parts]).removesuffix(".__init__")


def _registers(file: Path, name: str) -> bool:
    with contextlib.suppress(OSError):
        text = file.read_text("utf-8", "replace")
        return "register(" in text and any(f"{quote}{name}{quote}" in text for quote in "\"'")
    return False


def _gymnasium_packages() -> dict[str, Path]:
    """The folder or file of each installed package that requires Gymnasium. None is imported."""
    found = {}
    for each in metadata.distributions():
        if any(map(_NEEDS_GYMNASIUM.match, each.requires or ())) and each.name != "packtune":
            listed = (each.read_text("top_level.txt") or "").split()
            files = (file.parts[0].removesuffix(".py") for file in each.files or ())
            for package in filter(str.isidentifier, {each.name.replace("-", "_"), *listed, *files}):
                with contextlib.suppress(ValueError):
                    spec = importlib.util.find_spec(package)
                    if spec and spec.origin:
                        file = Path(spec.origin)
                        found[package] = file.parent if file.stem == "__init__" else file
    return found
