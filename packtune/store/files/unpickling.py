"""Loads the pickles of a sweep folder. Only one that is trusted may name any code that it likes."""

import io
import pickle
from collections.abc import Collection
from typing import Any

from packtune.store.migrations import MOVED_MODULES

DATA = frozenset(
    {
        *(f"builtins.{name}" for name in ("complex", "range", "slice")),
        *(f"collections.{name}" for name in ("OrderedDict", "deque")),
        *("numpy.dtype", "numpy.ndarray", "numpy._core.numeric._frombuffer"),
        *("numpy._core.multiarray._reconstruct", "numpy._core.multiarray.scalar"),
    }
)
"""The names that an untrusted pickle may use: enough for built-in types and numpy arrays."""


class NamesCode(pickle.UnpicklingError):
    """A pickle that had to be data names a class or a function. Nothing has been imported."""


class CheckpointUnpickler(pickle.Unpickler):
    """An unpickler that finds our modules where they have moved, and only the `allowed` names."""

    def __init__(self, content: bytes, allowed: Collection[str] | None = None) -> None:
        super().__init__(io.BytesIO(content))
        self._allowed = allowed

    def find_class(self, module: str, name: str) -> Any:
        module = MOVED_MODULES.get(module, module)
        if self._allowed is not None and f"{module}.{name}" not in self._allowed:
            raise NamesCode(f"{module}.{name}"[:200])
        return super().find_class(module, name)


def unpickled(content: bytes, allowed: Collection[str] | None = None) -> Any:
    return CheckpointUnpickler(content, allowed).load()
