"""Finds the class, function or Gymnasium entry that a spec names, and applies its wrappers."""

import copy
import pkgutil
import sys
from collections.abc import Callable
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import VectorEnv

from packtune import user_code
from packtune.envs.building.ids import registered_env
from packtune.errors import BadInput, close_name, place_of_definition
from packtune.search_spaces.configs import RunEnv
from packtune.secret_values import Mask, resolved

Maker = EnvSpec | Callable[..., Any]
"""What builds an env: its entry in Gymnasium's registry, its class or a function."""


def mask_of(env: RunEnv) -> Mask:
    """The mask that hides the secrets among the settings of an env and its wrappers."""
    return Mask.of([dict(env.settings), *(each.settings for each in env.wrappers)])


def load_code(env: RunEnv, reference: str) -> Any:
    """The class or function that a reference names, or that was passed in its place."""
    if reference in env.objects:
        return env.objects[reference]
    if reference.startswith("__main__:") or "<" in reference:
        raise BadInput(
            f"{reference} was passed to packtune.run as an object; only that program has it"
        )
    try:
        return user_code.load_attribute(reference, env.folder)
    except BadInput as error:
        if hint := _close_module(error.__cause__, reference):
            raise BadInput(f"{error}; {hint}") from error.__cause__
        raise


def _close_module(error: BaseException | None, reference: str) -> str | None:
    """A hint if a package lacks the module named. PettingZoo's hold a version, and get replaced."""
    module = reference.rpartition(":")[0]
    package = module.rpartition(".")[0]
    if not isinstance(error, ModuleNotFoundError) or error.name != module:
        return None
    folders = getattr(sys.modules.get(package), "__path__", [])
    return close_name(module, [each.name for each in pkgutil.iter_modules(folders, f"{package}.")])


def maker_of(env: RunEnv) -> Maker:
    """Find an env by its Gymnasium id, or as `file.py:Class`. Raises BadInput if there is none."""
    if env.registered:
        return env.registered
    if env.reference.endswith(".py"):
        raise BadInput(f"name the env's class too, as in '{env.reference}:MyEnv'")
    where, _, name = env.reference.rpartition(":")
    if where and (name.isidentifier() or "<" in name or env.reference in env.objects):
        return load_code(env, env.reference)
    return registered_env(env.reference, env.folder)


def entry_point_of(maker: Maker) -> Any:
    """The class or function behind a maker. Gymnasium may hold it as `module:name`."""
    return maker.entry_point or maker.vector_entry_point if isinstance(maker, EnvSpec) else maker


def constructor_of(maker: Maker) -> Callable[..., Any]:
    """The class or function that gets the `env_config`."""
    entry = entry_point_of(maker)
    return load_env_creator(entry) if isinstance(entry, str) else entry


def registered_keywords(spec: EnvSpec) -> dict[str, Any]:
    """The keywords that an id brings with it, and the one that Gymnasium itself takes."""
    return {"max_episode_steps": spec.max_episode_steps} | spec.kwargs


def wrapped(env: RunEnv, built: Any, classes: tuple[type, ...] = (gym.Env, VectorEnv)) -> Any:
    """Put a newly built env into the spec's wrappers. It is closed if one of them fails."""
    try:
        for wrapper in env.wrappers:
            wrap = load_code(env, wrapper.use)
            outer = wrap(built, **resolved(copy.deepcopy(wrapper.settings)))
            if not isinstance(outer, classes):
                what = "env of this kind" if hasattr(outer, "step") else "env"
                raise BadInput(
                    f"the wrapper {wrapper.use} returned no {what}{place_of_definition(wrap)}"
                )
            built = outer
    except BaseException:
        built.close()
        raise
    return built
