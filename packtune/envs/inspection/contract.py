"""Checks what an env's `reset` and `step` return, and says what they should have."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import iterate

from packtune.envs.building.keywords import parameters_of
from packtune.envs.failures import EnvMistake
from packtune.envs.simulators.groups import first_array, is_on_device
from packtune.envs.spaces.facts import spaces_of
from packtune.envs.spaces.observations import observation_writer
from packtune.envs.stepping.copies import single_number
from packtune.envs.stepping.vectors import one_for_each
from packtune.envs.wrappers import layers_of
from packtune.errors import short_repr

GIVES_TENSORS = (
    "it gives tensors for several envs at once, so it must be built by a class or function that "
    "takes the keyword num_envs"
)
_RESULTS = {
    "reset": ("observation", "info"),
    "step": ("observation", "reward", "terminated", "truncated", "info"),
}


@contextlib.contextmanager
def checked_layers(env: Any) -> Iterator[None]:
    """Within this block, a call that breaks the contract raises EnvMistake.

    The innermost env is checked too, since a wrapper would only fail to unpack its results.
    """
    base = layers_of(env)[-1]
    with contextlib.ExitStack() as undo:
        for layer in [env] if base is env else [base, env]:
            for name in _RESULTS.keys() - vars(layer).keys():
                method = getattr(layer, name)
                vars(layer)[name] = functools.partial(_checked, layer, name, method, layer is env)
                undo.callback(vars(layer).pop, name)
        yield


def _checked(
    layer: Any, name: str, method: Callable[..., Any], is_outer: bool, *args: Any, **keywords: Any
) -> Any:
    try:
        return _checked_call(layer, name, method, is_outer, *args, **keywords)
    except EnvMistake as mistake:
        raise mistake.by(layer, name) from None


def _checked_call(
    layer: Any, name: str, method: Callable[..., Any], is_outer: bool, *args: Any, **keywords: Any
) -> Any:
    parameters = parameters_of(method)
    takes_any = any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    if parameters and not takes_any and (missing := keywords.keys() - parameters.keys()):
        raise EnvMistake(_lacks(min(missing)))
    if name == "reset" and keywords and not parameters:
        raise EnvMistake(_lacks("seed"))
    results, names = method(*args, **keywords), _RESULTS[name]
    if not isinstance(results, tuple | list) or len(results) != len(names):
        is_counted = isinstance(results, tuple)
        found = f"{len(results)} values" if is_counted else short_repr(results)
        old = ", and not the 4 of the old Gym" if name == "step" and found == "4 values" else ""
        raise EnvMistake(
            f"{name} returned {found}; it should return {len(names)}{old}: ({', '.join(names)})"
        )
    if not isinstance(results[-1], Mapping):
        raise EnvMistake(
            f"{name} returned {short_repr(results[-1])} as its info; it should be a dict"
        )
    if is_outer:
        try:
            _check_values(layer, name, dict(zip(names, results, strict=True)))
        except Exception:
            if isinstance(layer, VectorEnv) and is_on_device(first_array(results)):
                raise EnvMistake(GIVES_TENSORS) from None
            raise
    return results


def _lacks(keyword: str) -> str:
    return f"reset takes no '{keyword}'; it should be reset(self, *, seed=None, options=None)"


def _check_values(env: Any, call: str, results: dict[str, Any]) -> None:
    space, observation = spaces_of(env)[0], results["observation"]
    if isinstance(env, VectorEnv):
        observation = next(iter(iterate(env.observation_space, observation)))
    row = np.zeros(gym.spaces.flatdim(space))
    try:
        observation_writer(space)(observation, row)
    except EnvMistake as mistake:
        raise EnvMistake(str(mistake).replace("the env gave", f"{call} returned")) from None
    if not np.isfinite(row).all():
        raise EnvMistake(
            f"{call} returned an observation that holds {row[~np.isfinite(row)][0]}; all its "
            "numbers should be finite"
        )
    for name in _RESULTS[call][1:-1]:
        value = results[name]
        if isinstance(env, VectorEnv):
            value = one_for_each(value, name, env.num_envs)[0]
        if not np.isfinite(number := single_number(value, name)):
            raise EnvMistake(f"step returned {number} as its {name}; it should be finite")
