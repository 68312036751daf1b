"""Hashes an env that the running script or notebook defines.

Hashing that whole program would not do, because it holds the spec too, which may change. So the
hash covers only what the env reaches: classes, functions and plain data.
"""

import contextlib
import dataclasses
import dis
import functools
import hashlib
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from gymnasium.envs.registration import EnvSpec


def hashes_of_program(registered: EnvSpec | None) -> dict[str, str]:
    """The hash of a registered env, by its name. Empty unless the running program defines it."""
    maker: Any = registered and registered.entry_point
    while isinstance(maker, functools.partial):
        maker = maker.func
    if not registered or not _is_programs_code(maker):
        return {}
    parts = [registered.entry_point, registered.kwargs, registered.max_episode_steps]
    return {f"__main__:{maker.__name__}": _hash_of(parts)}


def hashes_of_objects(objects: Mapping[str, Any]) -> dict[str, str]:
    """The hash of each class or function that a spec holds in place of a reference."""
    return {reference: _hash_of(_parts_of(each)) for reference, each in objects.items()}


def _parts_of(held: Any) -> list[Any]:
    """What to hash of an object in a spec: a callable itself, or an RLlib config's settings."""
    if callable(held):
        return [held]
    settings = vars(held)
    specs = [each for each in settings.values() if dataclasses.is_dataclass(each)]
    for spec in specs:
        inner = getattr(spec, "rl_module_specs", None)
        specs += inner.values() if isinstance(inner, dict) else ()
    return [settings, *map(vars, specs)]


def _hash_of(parts: list[Any]) -> str:
    seen, digest = set(), hashlib.sha256()
    for part in parts:
        if isinstance(part, bool | int | float | str | bytes | np.generic | None):
            digest.update(f"{part!r},".encode())
        elif id(part) not in seen:
            seen.add(id(part))
            digest.update(_content_of(part))
            parts += _reached_from(part)
    return digest.hexdigest()[:12]


def _is_programs_code(part: Any) -> bool:
    """Whether a class or function is defined in the running program, or inside a function."""
    is_code = isinstance(part, type | FunctionType)
    return is_code and (part.__module__ == "__main__" or "<" in part.__qualname__)


def _content_of(part: Any) -> bytes:
    if isinstance(part, np.ndarray) and not part.dtype.hasobject:
        return part.tobytes()
    # A notebook keeps the source of functions, and not of classes.
    with contextlib.suppress(OSError, TypeError):
        return inspect.getsource(part).encode() if _is_programs_code(part) else b""
    return b""


def _reached_from(part: Any) -> Iterable[Any]:
    """What a value holds or calls. Of an object of any other kind, only its class counts."""
    match part:
        case type() if _is_programs_code(part):
            # Python adds attributes of its own, some only once an instance has been pickled.
            own = [v for name, v in vars(part).items() if callable(v) or not name.startswith("__")]
            return [*part.__bases__, *own]
        case FunctionType() if _is_programs_code(part):
            return _variables_of(part)
        case functools.partial():
            return part.func, part.args, part.keywords
        case property():
            return part.fget, part.fset
        case staticmethod() | classmethod():
            return [part.__func__]
        case dict():
            return [*part, *part.values()]
        case list() | tuple():
            return part
        case set() | frozenset():
            return sorted(part, key=repr)
    return [type(part)]


def _variables_of(function: FunctionType) -> Iterator[Any]:
    """A function's defaults, and the values that it reads from outside."""
    yield from (function.__defaults__, function.__kwdefaults__)
    yield from map(function.__globals__.get, _globals_read_by(function.__code__))
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            yield cell.cell_contents


def _globals_read_by(code: CodeType) -> Iterator[str]:
    yield from (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_read_by(constant)
