"""Undoes what a test leaves in its process, so that no result depends on the tests before it."""

import contextlib
import inspect
import os
import sys
from pathlib import Path

import gymnasium as gym

from packtune import user_code
from packtune.provenance import code_hashes

TESTS = Path(__file__).parent


def disown_test_files():
    """Keep the test files out of each run's `code`, which would depend on those collected.

    Every sweep would also hash them all, and list the libraries that they import as its env's.
    """
    for name, module in list(sys.modules.items()):
        if name.startswith("tests.") and name.rpartition(".")[2].startswith("test_"):
            code_hashes._examined[name] = module, None
    code_hashes._latest = {}, {}


@contextlib.contextmanager
def variables_restored():
    """It sets only those that differ, since Ray's threads may read the others meanwhile."""
    before = dict(os.environ)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before.items() - os.environ.items())


@contextlib.contextmanager
def users_code_forgotten(temporary):
    """Forgets a user's modules, their folders and their envs. A worker is a new process.

    An installed library is imported only once, so it keeps its envs and its part of `sys.path`.
    """
    path, modules, envs = list(sys.path), set(sys.modules), set(gym.registry)
    versions, own_names = dict(user_code.loaded_versions), set(user_code._own_names)
    imported_by = {where: set(names) for where, names in user_code.imported_by.items()}
    try:
        yield
    finally:
        gone = {name for name in sys.modules.keys() - modules if _is_users(name, temporary)}
        for name in gone:
            del sys.modules[name]
        for name in gym.registry.keys() - envs:
            home = _home_of(gym.registry[name].entry_point)
            if home in gone or home.rpartition(".")[2].startswith("test_"):
                del gym.registry[name]
        sys.path[:] = [p for p in sys.path if p not in path and _is_installed(p, temporary)] + path
        for version in list(user_code._loaded):
            if version[0] not in versions and version[0].parent != TESTS:
                del user_code._loaded[version]
                user_code.loaded_versions.pop(version[0], None)
        user_code._own_names.intersection_update(own_names)
        user_code.imported_by.clear()
        user_code.imported_by.update(imported_by)


def _is_installed(place, temporary):
    return "site-packages" in str(place) and not str(place).startswith(str(temporary))


def _is_users(name, temporary):
    """The tests' own envs and models stay, since it takes long to load them for each test."""
    module = sys.modules[name]
    file = inspect.getattr_static(module, "__file__", None)
    if not isinstance(file, str):  # A folder without an __init__.py has only its places.
        return f"'{temporary}" in repr(inspect.getattr_static(module, "__path__", None))
    if name.startswith(user_code.MODULE_PREFIX):
        return Path(file).parent != TESTS
    if file.startswith(str(temporary)):
        return True
    return name.partition(".")[0] != "tests" and bool(code_hashes._users_file(name, module))


def _home_of(entry_point):
    if isinstance(entry_point, str):
        return entry_point.partition(":")[0]
    return getattr(entry_point, "__module__", None) or ""
