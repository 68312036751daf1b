"""Reads from Gymnasium's spaces what planning and the engines need to know of an env."""

import math
from typing import Any

import gymnasium as gym
from gymnasium.vector import VectorEnv

from packtune.algorithms.env_facts import EnvFacts


def spaces_of(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action space of one env, also where `env` is a vector of them."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def facts_of(observations: gym.Space[Any], actions: gym.Space[Any]) -> EnvFacts:
    """The facts that follow from an env's spaces alone."""
    size = gym.spaces.flatdim(observations)
    observation_facts: dict[str, Any] = {"shape": (size,)}
    if isinstance(observations, gym.spaces.Box):
        observation_facts = {
            "shape": observations.shape or (size,),
            "uint8": bool(observations.dtype == "uint8"),
        }
    if isinstance(actions, gym.spaces.Discrete):
        return EnvFacts(size, "discrete", int(actions.n), **observation_facts)
    if isinstance(actions, gym.spaces.Box) and actions.low.dtype.kind == "f":
        return EnvFacts(size, "continuous", math.prod(actions.shape), **observation_facts)
    return EnvFacts(size, "other", gym.spaces.flatdim(actions), **observation_facts)
