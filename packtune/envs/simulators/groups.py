"""Finds a simulator's spaces and arrays, and the groups of its observation. It needs no torch."""

from collections.abc import Mapping
from typing import Any

import gymnasium as gym
import numpy as np

from packtune.envs.spaces.facts import Spaces
from packtune.envs.wrappers import layers_of

POLICY, CRITIC = "policy", "critic"
"""Isaac Lab's names for two groups of a Dict observation."""


def attribute(env: Any, name: str) -> Any:
    """An attribute of the outermost layer that has it, or None. A wrapper passes none on."""
    found = (getattr(layer, name, None) for layer in layers_of(env))
    return next((each for each in found if each is not None), None)


def single_spaces(env: Any) -> Spaces | None:
    """The spaces of one of its envs, if it has the attributes of a vector env."""
    spaces = attribute(env, "single_observation_space"), attribute(env, "single_action_space")
    return None if any(each is None for each in spaces) else spaces


def is_on_device(array: Any) -> bool:
    """Whether this is an array with DLPack, and not numpy's."""
    return hasattr(array, "__dlpack__") and not isinstance(array, np.ndarray)


def first_array(value: Any) -> Any:
    """The first leaf of nested mappings and tuples. TensorDict's class is no Mapping."""
    while isinstance(value, tuple | list) or hasattr(value, "keys"):
        value = next(iter(value.values() if hasattr(value, "keys") else value), None)
    return value


def has_policy_group(space: gym.Space[Any]) -> bool:
    return isinstance(space, gym.spaces.Dict) and POLICY in space.spaces


def for_policy(space: gym.Space[Any], observation: Any) -> Any:
    """What the policy sees of an observation in this space: every group but the critic's."""
    if not has_policy_group(space) or not isinstance(observation, Mapping | gym.spaces.Dict):
        return observation
    assert isinstance(space, gym.spaces.Dict)
    names = [name for name in space.spaces if name != CRITIC]
    return {name: observation[name] for name in names} if names[1:] else observation[POLICY]


def policy_space(space: gym.Space[Any]) -> gym.Space[Any]:
    seen = for_policy(space, space)
    return gym.spaces.Dict(list(seen.items())) if isinstance(seen, dict) else seen


def critic_space(space: Any) -> gym.Space[Any] | None:
    return space.spaces.get(CRITIC) if has_policy_group(space) else None
