"""Finds a wrapper that changes each observation by those that came before it.

A policy learns to read such a wrapper's statistics as they are late in training. An evaluation, or
whoever uses the exported policy, builds a new wrapper whose statistics start from nothing.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from packtune.envs.inspection.random_play import Build, Player, as_bytes
from packtune.envs.stepping.stalls import Stalled
from packtune.envs.wrappers import layers_of
from packtune.hyperparameters.env_facts import EnvFacts

_NORMALISERS = wrappers.NormalizeObservation, wrappers.vector.NormalizeObservation
_STARTS, _STEPS = 4, 3
# An env whose steps take longer is not worth building and playing again.
_SLOW_STEP = 0.1


def _layers(env: Any) -> list[Any]:
    """An env's layers and, for a `SyncVectorEnv`, also those of its first copy."""
    layers = layers_of(env)
    return layers + (_layers(layers[-1].envs[0]) if isinstance(layers[-1], SyncVectorEnv) else [])


def known_normaliser(env: Any) -> str | None:
    """The name of a `NormalizeObservation` in an env, unless its statistics are frozen."""
    for layer in _layers(env):
        if isinstance(layer, _NORMALISERS) and layer.update_running_mean:
            return type(layer).__name__
        is_normalised = isinstance(layer, AsyncVectorEnv) and all(
            layer.call("has_wrapper_attr", name)[0] for name in ("obs_rms", "update_running_mean")
        )
        if is_normalised and layer.get_attr("update_running_mean")[0]:
            return wrappers.NormalizeObservation.__name__
    return None


def has_own_wrappers(env: Any) -> bool:
    """Whether an env has a wrapper that is not Gymnasium's, and so must be tested for memory."""
    layers = (each for each in _layers(env) if len(layers_of(each)) > 1)
    return any(not type(each).__module__.startswith("gymnasium.") for each in layers)


def remembering_wrapper(build: Build, facts: EnvFacts) -> str | None:
    """The name of a wrapper whose observations depend on what it saw several episodes ago.

    Two new envs get different pasts and then the same seed. The innermost layer in which they
    differ is at fault, if it is a wrapper and if two envs with the same past agree there.
    """
    if facts.step_time.seconds > _SLOW_STEP:
        return None
    with contextlib.suppress(Exception, SystemExit, Stalled):
        first, second = (list(_starts_after(build, facts, past)) for past in (1, 2))
        differing = (i for i, (a, b) in enumerate(zip(first, second, strict=True)) if a != b)
        if (index := next(differing, 0)) and list(_starts_after(build, facts, 1)) == first:
            return first[index][0]
    return None


def _starts_after(build: Build, facts: EnvFacts, past: int) -> Iterator[tuple[str, bytes]]:
    """Play a new env with the seeds of this `past`; then yield what each layer gives on a reset.

    Layers come from the env outwards, with their names. All pasts end with the same episodes,
    so that a memory of just the last steps leaves no trace.
    """
    with contextlib.closing(build()) as env:
        for seed in [*range(past * _STARTS, (past + 1) * _STARTS), 0, 0]:
            player = Player(env, facts, seed)
            player.reset()
            for _ in range(_STEPS):
                player.step()
        for layer in reversed(_layers(env)):
            yield type(layer).__name__, as_bytes(layer.reset(seed=0)[0])
