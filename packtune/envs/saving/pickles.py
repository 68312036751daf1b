"""Saves an env for a checkpoint: as a pickle, or as a state that a newly built env takes on.

A pickle of an env that holds a folder, a process or a connection would share that with the
original. Such an env shows itself by having work to do when it is closed.
"""

import inspect
import io
import pickle
import sys
import weakref
from types import FrameType
from typing import Any

import cloudpickle
from gymnasium.utils import EzPickle
from gymnasium.vector import VectorEnv

from packtune.envs.saving.mujoco_state import is_mujoco, mujoco_state, set_mujoco_state
from packtune.envs.wrappers import layers_of
from packtune.process_state import collection_paused
from packtune.store.files.unpickling import CheckpointUnpickler

_ONLY_LOOKING = (hasattr, getattr, isinstance, len, print)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, EzPickle):
            raise pickle.PicklingError(f"{kind.__name__} pickles its arguments, not its state")
        cleanup = getattr(kind, "__del__", None)
        cleans_up = inspect.isfunction(cleanup) and cleanup is not vars(VectorEnv).get("__del__")
        if kind is weakref.finalize or (cleans_up and not restores_itself(value)):
            raise pickle.PicklingError(f"a {kind.__name__} in it cleans up when it is deleted")
        return super().reducer_override(value)


def pickled(value: Any) -> bytes:
    """Pickle envs. Raises where that would lose state, or share a resource with the original."""
    _Pickler(content := io.BytesIO()).dump(value)
    return content.getvalue()


def restores_itself(value: Any) -> bool:
    """Whether an object has a `__setstate__` of its own, and so can be trusted to unpickle."""
    is_written = inspect.isfunction(getattr(type(value), "__setstate__", None))
    return is_written and not isinstance(value, EzPickle)


def _has_state_pair(base: Any) -> bool:
    """Whether an env has `get_state()` and `set_state(state)`. MuJoCo's takes two arguments."""
    getter, setter = (getattr(base, name, None) for name in ("get_state", "set_state"))
    try:
        inspect.signature(getter).bind(), inspect.signature(setter).bind(None)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return False
    return True


def offers_state(env: Any) -> bool:
    """Whether an env's state can be read out and given to a new one, if it does not pickle."""
    base = layers_of(env)[-1]
    return _has_state_pair(base) or is_mujoco(base)


def saved_state(env: Any) -> bytes:
    """The state of an env that `offers_state`, with its generator and its pickled wrappers."""
    base = layers_of(env)[-1]
    state = base.get_state() if _has_state_pair(base) else mujoco_state(base)

    class LeavingOutBase(_Pickler):
        def persistent_id(self, value: Any) -> str | None:
            return "env" if value is base else None  # `with_state` fills in the new env.

    LeavingOutBase(content := io.BytesIO()).dump((env, state, base.np_random))
    return content.getvalue()


def with_state(fresh: Any, content: bytes) -> Any:
    """Give a newly built env what `saved_state` returned. Returns it in the saved wrappers."""
    fresh.reset(seed=0)
    base = layers_of(fresh)[-1]

    class Filling(CheckpointUnpickler):
        def persistent_load(self, name: str) -> Any:
            return base

    env, state, generator = Filling(content).load()
    if _has_state_pair(base):
        base.set_state(state)
    else:
        set_mujoco_state(base, state)
    base.np_random = generator
    return env


def close_and_watch(env: Any) -> list[Any]:
    """Close an env, and return those of its layers that did any work for that.

    Such a layer holds a resource, like a file or a socket. Work means calling a built-in function,
    since every effect outside Python goes through one.
    """
    layers, working = layers_of(env), {}

    def watch(frame: FrameType | None, event: str, function: Any) -> None:
        if event != "c_call" or any(function is each for each in _ONLY_LOOKING):
            return
        while frame:
            owner = frame.f_locals.get("self") if frame.f_code.co_name == "close" else None
            if any(owner is layer for layer in layers):
                working[id(owner)] = owner
                return
            frame = frame.f_back

    previous = sys.getprofile()
    with collection_paused():  # The finalisers of other objects would count as work.
        sys.setprofile(watch)
        try:
            env.close()
        finally:
            sys.setprofile(previous if callable(previous) else None)
    return list(working.values())
