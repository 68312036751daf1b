"""Reads from Gymnasium's spaces what planning and the engines need to know of an env."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv

from packtune.algorithms.env_facts import EnvFacts, ImagePart
from packtune.envs.actions import axes_of, choices_of, holds_whole_numbers, leaves
from packtune.errors import BadInput


def spaces_of(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action space of one env, also where `env` is a vector of them."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def facts_of(
    observations: gym.Space[Any], actions: gym.Space[Any], known: EnvFacts | None = None
) -> EnvFacts:
    """The facts that follow from an env's spaces, with all others as `known` has them."""
    for name, space in {"observation_space": observations, "action_space": actions}.items():
        if not isinstance(space, gym.Space):
            raise BadInput(f"its {name} is {space!r}; it should be one of gymnasium.spaces")
    if not observations.is_np_flattenable:
        raise BadInput(f"its observations cannot be flattened to a vector: {observations}")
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
    }
    return replace(known, **found) if known else EnvFacts(**found)


def _image_parts(observations: gym.Space[Any]) -> tuple[ImagePart, ...]:
    parts, first = [], 0
    for _, leaf in leaves(observations):
        if isinstance(leaf, gym.spaces.Box) and len(leaf.shape) == 3:
            parts.append(ImagePart(first, leaf.shape, bool(leaf.dtype == "uint8")))
        first += gym.spaces.flatdim(leaf)
    return tuple(parts)
