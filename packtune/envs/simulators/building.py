"""Builds the one simulator of a process, and handles the global generators that it draws from."""

import contextlib
import functools
import random
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.envs.registration import EnvSpec

from packtune.envs.building.builder import constructor_of, maker_of, registered_keywords, wrapped
from packtune.envs.building.constructors import EnvContext, construct, with_keywords
from packtune.envs.building.keywords import parameters_of
from packtune.envs.simulators.libraries import library_of, named_maker, with_resets
from packtune.search_spaces.configs import RunEnv


@contextlib.contextmanager
def _without_arguments() -> Iterator[None]:
    """Isaac Sim's app reads the command line, which here is that of Ray's worker."""
    arguments, sys.argv = sys.argv, sys.argv[:1]
    try:
        yield
    finally:
        sys.argv = arguments


@_without_arguments()
def built(env: RunEnv, count: int, seed: int, device: torch.device) -> Any:
    """Build `count` envs in their wrappers.

    The maker also gets `seed` and `device`, if it names them and the `env_config` does not.
    """
    offered, context = {"seed": seed, "device": str(device)}, EnvContext(env.settings)
    context["num_envs"] = count
    if library_of(env.reference):
        with seeded(seed):
            return named_maker(env.reference)(functools.partial(wrapped, env), **offered | context)
    maker = maker_of(env)
    constructor = constructor_of(maker)
    preset = registered_keywords(maker) if isinstance(maker, EnvSpec) else {}
    for name in offered.keys() & parameters_of(constructor).keys() - preset.keys():
        context.setdefault(name, offered[name])
    with seeded(seed):
        if not isinstance(maker, EnvSpec):
            envs = construct(maker, context)
        elif maker.entry_point is None:
            make = functools.partial(gym.make_vec, replace(maker), context.pop("num_envs"))
            envs = with_keywords(constructor, context, make, preset | {"num_envs": count})
        else:
            make_one = functools.partial(gym.make, maker, disable_env_checker=True)
            envs = construct(constructor, context, make_one, preset)
        return with_resets(wrapped(env, envs))


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators, for a block that builds or resets a simulator.

    Isaac Lab has cuDNN choose kernels by their speed whenever it is seeded, which is undone.
    """
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    benchmark = torch.backends.cudnn.benchmark
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = benchmark


def generator_states() -> tuple[Any, ...]:
    on_card = torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None
    return random.getstate(), np.random.get_state(), torch.get_rng_state(), on_card


def set_generator_states(states: tuple[Any, ...]) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])
    if states[3] is not None:
        torch.cuda.set_rng_state(states[3])
