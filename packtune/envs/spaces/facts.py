"""Reads from Gymnasium's spaces what planning and the engines need to know of an env."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from packtune.envs.spaces.actions import (
    Path,
    as_keys,
    axes_of,
    choices_of,
    holds_whole_numbers,
    leaves,
)
from packtune.errors import BadInput, flow_yaml
from packtune.hyperparameters.env_facts import Entry, EnvFacts, ImagePart
from packtune.search_spaces.schema.wrappers import Wrapper

Spaces = tuple[gym.Space[Any], gym.Space[Any]]
"""The observation space and the action space of one env."""


def spaces_of(env: Any) -> Spaces:
    """The observation and action space of one env, also where `env` is a vector of them."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def facts_of(
    observations: gym.Space[Any], actions: gym.Space[Any], known: EnvFacts | None = None
) -> EnvFacts:
    """Read an env's sizes and shapes from its spaces. All other facts are taken from `known`."""
    for name, space in {"observation_space": observations, "action_space": actions}.items():
        if not isinstance(space, gym.Space):
            raise BadInput(f"its {name} is {space!r}; it should be one of gymnasium.spaces")
    if unusable := unusable_parts(observations):
        raise BadInput(_cannot_flatten(observations, unusable))
    size, is_box = gym.spaces.flatdim(observations), isinstance(observations, gym.spaces.Box)
    choices, kind = choices_of(actions), "other"
    if isinstance(actions, gym.spaces.Discrete):
        kind = "discrete"
    elif isinstance(actions, gym.spaces.Box) and not holds_whole_numbers(actions):
        kind = "continuous"
    found: dict[str, Any] = {
        "observation_size": size,
        "actions": kind,
        "action_size": sum(choices) + len(axes_of(actions).low),
        "other_choices": choices if kind == "other" else (),
        "unbounded_actions": not np.isfinite(axes_of(actions)).all(),
        "shape": (is_box and observations.shape) or (size,),
        "uint8": is_box and bool(observations.dtype == "uint8"),
        "image_parts": () if is_box else _image_parts(observations),
        "entries": _entries(observations),
    }
    return replace(known, **found) if known else EnvFacts(**found)


def unusable_parts(observations: gym.Space[Any]) -> dict[Path, gym.Space[Any]]:
    """The parts of an observation that Gymnasium cannot flatten to a fixed number of numbers."""
    return {path: leaf for path, leaf in leaves(observations) if not _flattens(leaf)}


def _flattens(space: gym.Space[Any]) -> bool:
    try:
        return space.is_np_flattenable and gym.spaces.flatdim(space) >= 0
    except (NotImplementedError, ValueError):
        return False


def filter_for(observations: gym.Space[Any]) -> Wrapper | None:
    """A `FilterObservation` that drops the `unusable_parts` and nothing else, if one can."""
    if not isinstance(observations, gym.spaces.Dict | gym.spaces.Tuple):
        return None
    unusable, paths = unusable_parts(observations), [path for path, _ in leaves(observations)]
    kept = list(dict.fromkeys(path[0] for path in paths if path not in unusable))
    if not kept or any(path[0] in kept for path in unusable):
        return None
    return Wrapper("gymnasium.wrappers:FilterObservation", {"filter_keys": kept})


def _cannot_flatten(observations: gym.Space[Any], unusable: dict[Path, gym.Space[Any]]) -> str:
    parts = (f"observation{as_keys(path)} is a {type(s).__name__}" for path, s in unusable.items())
    fault = (
        f"its {' and its '.join(parts)}, which cannot be flattened to a vector of numbers. Add a "
        "wrapper that encodes it"
    )
    if wrapper := filter_for(observations):
        return f"{fault}, or leave it out: `wrappers: {flow_yaml([wrapper.written()])}`"
    return fault


def _entries(observations: gym.Space[Any]) -> tuple[Entry, ...]:
    entries, first = [], 0
    for key, space in observations.items() if isinstance(observations, gym.spaces.Dict) else ():
        entries.append(Entry(key, first, gym.spaces.flatdim(space)))
        first += entries[-1].size
    return tuple(entries)


def _image_parts(observations: gym.Space[Any]) -> tuple[ImagePart, ...]:
    parts, first = [], 0
    for _, leaf in leaves(observations):
        if isinstance(leaf, gym.spaces.Box) and len(leaf.shape) == 3:
            parts.append(ImagePart(first, leaf.shape, bool(leaf.dtype == "uint8")))
        first += gym.spaces.flatdim(leaf)
    return tuple(parts)
