"""Finds the installed packages that an env uses, so that a run's record has their versions."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from importlib import metadata
from types import FunctionType, ModuleType

from packtune.envs.building.builder import Maker, entry_point_of
from packtune.envs.building.families import family_of
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput
from packtune.provenance.code_hashes import OUR_PACKAGES, users_modules
from packtune.provenance.versions import versions
from packtune.search_spaces.configs import RunEnv
from packtune.user_code import MODULE_PREFIX


def env_packages(env: RunEnv) -> dict[str, str]:
    """The version of the env's own package, and of those that its modules import directly.

    This imports the env's code. The packages that `versions` lists anyway are left out.
    """
    if env.trainer_code is not None:
        return {}
    names, home = set[str](), ""
    with contextlib.suppress(BadInput, ImportError):
        kind = kind_of(env)
        if not (names := kind.libraries()):
            home = _home_of(kind.maker())
    names = names or _packages_used_by(env, home)
    names -= {"", "__main__", "typing_extensions", *OUR_PACKAGES, *versions()}
    names -= sys.stdlib_module_names
    found = {name: _version(name) for name in sorted(names) if not name.startswith(MODULE_PREFIX)}
    return {name: version for name, version in found.items() if version}


def _home_of(maker: Maker) -> str:
    """Import the module that defines an env, and return its name."""
    entry = entry_point_of(maker)
    while isinstance(entry, functools.partial):
        entry = entry.func
    if not isinstance(entry, str):
        return str(getattr(entry, "__module__", ""))
    __import__(name := entry.partition(":")[0])
    return name


def _packages_used_by(env: RunEnv, home: str) -> set[str]:
    """The packages that the env's module `home`, its wrappers and the user's modules refer to."""
    own, wrapping = users_modules(), [wrapper.use.partition(":")[0] for wrapper in env.wrappers]
    modules = set(filter(None, map(sys.modules.get, [home, *own])))
    modules |= {base for module in modules for base in _modules_of_base_classes(module)}
    used = {
        home,
        *(name for name in wrapping if name in sys.modules),
        *(name for module in modules for name in _names_used_by(module)),
    }
    names = {name.partition(".")[0] for name in used - own.keys()}
    family = family_of(env.reference.rpartition(":")[2])
    return names | set(family.simulators if family and family.module in names else ())


def _modules_of_base_classes(module: ModuleType) -> Iterator[ModuleType]:
    """The modules that define the base classes of this module's classes.

    Python's own are left out, since any library may put classes there: MuJoCo does in `builtins`.
    """
    for value in list(vars(module).values()):
        if isinstance(value, type) and value.__module__ == module.__name__:
            names = {base.__module__ for base in value.__mro__} - sys.stdlib_module_names
            yield from filter(None, map(sys.modules.get, names))


def _names_used_by(module: ModuleType) -> Iterator[str]:
    yield module.__name__
    for value in list(vars(module).values()):
        if isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type | FunctionType):
            yield str(value.__module__)


@functools.cache
def _version(package: str) -> str | None:
    """An imported package's version. Listing all distributions is slow, so that comes last."""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return ", ".join(sorted(set(map(metadata.version, _distributions().get(package, []))))) or None


_distributions = functools.cache(metadata.packages_distributions)
