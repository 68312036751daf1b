"""Saves and restores Gymnasium's MuJoCo envs, which pickle only their arguments."""

import sys
from typing import Any

import numpy as np

_NOT_STATE = ("model", "data", "mujoco_renderer")
# The model's textures, meshes and their search trees are nearly all of its bytes.
_ASSETS = ("tex_", "mesh_", "bvh_", "oct_", "skin_")


def is_mujoco(env: Any) -> bool:
    mujoco = sys.modules.get("mujoco")
    return mujoco is not None and isinstance(getattr(env, "data", None), mujoco.MjData)


def _structs(env: Any) -> dict[str, Any]:
    return {"model": env.model, "options": env.model.opt, "data": env.data}


def _is_view_of_mujoco(value: Any) -> bool:
    while isinstance(value, np.ndarray):
        value = value.base
    return type(value).__name__ == "PyCapsule"


def _arrays_of(struct: Any) -> dict[str, np.ndarray]:
    names = (name for name in dir(struct) if not name.startswith(("_", *_ASSETS)))
    found = {name: getattr(struct, name) for name in names}
    return {n: each for n, each in found.items() if isinstance(each, np.ndarray) and each.size}


def mujoco_state(env: Any) -> dict[str, Any]:
    """All that a MuJoCo env needs to go on exactly: its attributes and its simulation's arrays.

    Positions and velocities fall short. Ant reads body positions that the last step derived, the
    solver starts from its last solution, and an env may randomise its model. An attribute that is
    a view of the simulation's memory is left to the new env's constructor.
    """
    attributes = {
        name: value
        for name, value in vars(env).items()
        if name not in _NOT_STATE and not _is_view_of_mujoco(value)
    }
    arrays = {
        part: {name: each.copy() for name, each in _arrays_of(struct).items()}
        for part, struct in _structs(env).items()
    }
    options = {name: getattr(env.model.opt, name) for name in dir(env.model.opt)}
    numbers = {name: each for name, each in options.items() if type(each) in (int, float)}
    return {"attributes": attributes, "arrays": arrays, "options": numbers, "time": env.data.time}


def set_mujoco_state(env: Any, state: dict[str, Any]) -> None:
    vars(env).update(state["attributes"])
    for part, struct in _structs(env).items():
        for name, array in _arrays_of(struct).items():
            saved = state["arrays"][part].get(name)
            # The others have an entry for each contact, and every step makes them anew.
            if saved is not None and saved.shape == array.shape and array.flags.writeable:
                array[...] = saved
    for name, value in state["options"].items():
        setattr(env.model.opt, name, value)
    env.data.time = state["time"]
