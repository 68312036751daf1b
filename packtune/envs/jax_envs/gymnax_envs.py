"""Builds an env in gymnax's form, and reads its steps."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
from gymnax.environments.spaces import gymnax_space_to_gym_space
from jax import Array

from packtune.envs.building.keywords import NAMED, parameters_of
from packtune.envs.failures import EnvMistake
from packtune.envs.jax_envs.base import JaxEnv, Transition
from packtune.errors import BadInput, short_repr, suggestion

_LIMIT, _FINAL = "max_steps_in_episode", "final_observation"
_ENDING = ("terminated", "truncated", _FINAL)


def with_settings(maker: Callable[..., Any], settings: Mapping[str, Any]) -> tuple[Any, Any]:
    """Build an env and its params. A setting is a keyword of the constructor, or a param."""
    keywords = [name for name, each in parameters_of(maker).items() if each.kind in NAMED]
    env = maker(**{name: value for name, value in settings.items() if name in keywords})
    params = env.default_params
    fields = [each.name for each in dataclasses.fields(params)]
    for name in (each for each in settings if each not in {*keywords, *fields}):
        raise BadInput(
            f"env_config.{name} is none of the env's params or keywords; "
            + suggestion(name, [*fields, *keywords])
        )
    changed = {n: _like(getattr(params, n), n, x) for n, x in settings.items() if n in fields}
    return env, dataclasses.replace(params, **changed)


def _like(default: Any, name: str, value: Any) -> Any:
    """A param's new value, in the type of its default. JAX would promote a wrong one silently."""
    usual = np.asarray(default)
    if usual.dtype.kind not in "biuf":
        return value
    given = np.asarray(value, object)
    kinds = (bool,) if usual.dtype == bool else (int, float)
    if not given.size or given.ndim != usual.ndim or any(type(x) not in kinds for x in given.flat):
        raise BadInput(
            f"env_config.{name} is {short_repr(value)}; it should be like its default, "
            f"{short_repr(usual.tolist())}"
        )
    # gymnax writes some of its floats as whole numbers, so a fraction is kept.
    is_whole = (given.astype(usual.dtype) == given).all()
    converted = given.astype(usual.dtype if is_whole or usual.dtype.kind == "f" else float)
    return jnp.asarray(converted) if usual.ndim else converted.item()


def _gymnasium_space(space: Any) -> gym.Space[Any]:
    return space if isinstance(space, gym.Space) else gymnax_space_to_gym_space(space)


def _is_of_gymnax(env: Any, method: str) -> bool:
    return getattr(getattr(env, method, None), "__module__", "").startswith("gymnax.")


class GymnaxEnv(JaxEnv):
    """Calls the env's public `step`, so that gymnax's wrappers and overrides of it apply."""

    resets_itself = True

    def __init__(self, built: Any) -> None:
        """`built` is an env, or an env and its params as `gymnax.make` gives them."""
        env, params = built if isinstance(built, tuple) else (built, built.default_params)
        self._env, self._params = env, params
        self.observation_space = _gymnasium_space(env.observation_space(params))
        self.action_space = _gymnasium_space(env.action_space(params))
        self.time_limit = int(getattr(params, _LIMIT, 0)) or None
        self._may_end_at_limit = self.time_limit and not _is_of_gymnax(env, "step_env")
        while _is_of_gymnax(env, "step") and "_env" in vars(env):  # One of its wrappers.
            env = env._env
        self.has_own_step = not _is_of_gymnax(env, "step")

    def reset(self, key: Array) -> tuple[Any, Any]:
        observation, state = self._env.reset(key, self._params)
        return state, observation

    def step(self, key: Array, state: Any, action: Any) -> Transition:
        step = self._step(key, state, action, self._params)
        if not self._may_end_at_limit:
            return step
        # Envs written for gymnax 0.x report the time limit as a termination. A true one would also
        # happen under a later limit. XLA can merge what the two steps share.
        try:
            later = dataclasses.replace(self._params, **{_LIMIT: getattr(self._params, _LIMIT) + 1})
            is_true = self._step(key, state, action, later).terminated
        except (TypeError, ValueError):  # The limit sets the shape of its state.
            return step
        is_cut = jnp.logical_and(step.truncated, jnp.logical_not(is_true))
        return step._replace(terminated=jnp.logical_and(step.terminated, ~is_cut))

    def _step(self, key: Array, state: Any, action: Any, params: Any) -> Transition:
        observation, state, reward, *flags, info = self._env.step(key, state, action, params)
        if len(flags) == 2:
            info = {**info, "terminated": flags[0], "truncated": flags[1]}
        if missing := [name for name in _ENDING if name not in info]:
            raise EnvMistake(
                f"step gave no '{missing[0]}', so a time limit cannot be told from an end; as in "
                "gymnax 1, it should return (obs, state, reward, terminated, truncated, info), "
                f"with the last observation in info['{_FINAL}']"
            ).by(self._env, "step")
        terminated, truncated, final = (info[name] for name in _ENDING)
        rest = {name: value for name, value in info.items() if name not in _ENDING}
        return Transition(state, observation, final, reward, terminated, truncated, rest)
