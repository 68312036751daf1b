"""Builds an env in Brax's form, which MuJoCo Playground's share, and gives it a time limit.

Brax's own wrappers are not used for that. `AutoResetWrapper` starts all of an env's episodes from
one state and drops their last observations, and `EpisodeWrapper` overlooks an end that falls within
a repeated action.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from packtune.envs.building.keywords import NAMED, parameters_of
from packtune.envs.jax_envs.base import JaxEnv, Transition
from packtune.errors import BadInput, short_repr, suggestion

EPISODES = {"episode_length": 1000, "action_repeat": 1}
"""The settings that are no keywords of an env, with the defaults of `brax.envs.create`."""


def mend_model_check() -> None:
    """Brax's check of a model reads `geom_solmix`, which MuJoCo has dropped. Its physics do not."""
    if (mujoco := sys.modules.get("mujoco")) and not hasattr(mujoco.MjModel, "geom_solmix"):
        mujoco.MjModel.geom_solmix = property(lambda model: np.ones(model.ngeom))


def with_settings(maker: Any, settings: Mapping[str, Any]) -> "BraxEnv":
    """Build an env from its class. A keyword may be one that it hands on to a base class."""
    known = _keywords_of(maker)
    for name in (each for each in settings if known is not None and each not in known | EPISODES):
        raise BadInput(
            f"env_config.{name} is none of the env's keywords; "
            + suggestion(name, [*(known or ()), *EPISODES])
        )
    episodes = {name: settings[name] for name in EPISODES if name in settings}
    own = {n: x for n, x in settings.items() if n not in EPISODES or n in (known or ())}
    return BraxEnv(maker(**own), episodes)


def _keywords_of(kind: type) -> dict[str, Any] | None:
    """None where a constructor takes any keywords, and no base class says which."""
    known: dict[str, Any] = {}
    for each in (each for each in kind.__mro__[:-1] if "__init__" in vars(each)):
        parameters = parameters_of(each).values()
        known |= {one.name: one for one in parameters if one.kind in NAMED and one.name != "sys"}
        if not any(one.kind == one.VAR_KEYWORD for one in parameters):
            return known
    return None if kind.__init__ is not object.__init__ else {}  # type: ignore[misc]


def _layers(env: Any) -> Iterator[Any]:
    while env is not None:
        yield env
        env = vars(env).get("env")


def _is(env: Any, wrapper: str) -> bool:
    return any(each.__name__.endswith(wrapper) for each in type(env).__mro__)


def _space_of(observation: Any) -> gym.Space[Any]:
    if isinstance(observation, Mapping):
        return gym.spaces.Dict({key: _space_of(each) for key, each in observation.items()})
    if observation.dtype == np.uint8:
        return gym.spaces.Box(0, 255, observation.shape, np.uint8)
    return gym.spaces.Box(-np.inf, np.inf, observation.shape, np.float32)


class BraxEnv(JaxEnv):
    """Its state is Brax's `State`, and the number of steps that the episode has lasted."""

    resets_itself = False

    def __init__(self, env: Any, episodes: Mapping[str, Any] = {}) -> None:
        mend_model_check()
        if _is(env, "AutoResetWrapper"):
            env = env.env
        if _is(env, "EpisodeWrapper"):
            episodes, env = {name: getattr(env, name) for name in EPISODES}, env.env
        for layer in _layers(env):
            if any(_is(layer, f"{name}Wrapper") for name in ("AutoReset", "Episode", "Vmap")):
                raise BadInput(
                    f"it lies in a {type(layer).__name__}; give an env that is neither batched "
                    "nor reset, with any EpisodeWrapper outermost, since packtune does both"
                )
        for name, value in episodes.items():
            if type(value) is not int or value < 1:
                raise BadInput(f"{name} is {short_repr(value)}; it should be a whole number from 1")
        self._length, self._repeats = ({**EPISODES, **episodes}[name] for name in EPISODES)
        self.time_limit = -(-self._length // self._repeats)
        # Under `jit`, each is traced only once.
        self._reset: Callable[..., Any] = jax.jit(env.reset)
        self._step: Callable[..., Any] = env.step
        first = self._reset.eval_shape(jax.ShapeDtypeStruct((2,), np.uint32))
        self.observation_space = _space_of(first.obs)
        self.action_space = gym.spaces.Box(-1, 1, (int(env.action_size),), np.float32)

    def reset(self, key: Array) -> tuple[Any, Any]:
        state = self._reset(key)
        return (state, jnp.int32(0)), state.obs

    def step(self, key: Array, state: Any, action: Any) -> Transition:
        state, age = state
        state = (self._step if self._repeats == 1 else self._repeated)(state, action)
        age, info = age + self._repeats, {**state.info, **state.metrics}
        ended, is_cut = jnp.asarray(state.done, bool), jnp.asarray(info.get("truncation", 0), bool)
        terminated, truncated = ended & ~is_cut, is_cut | (age >= self._length)
        seen = state.obs
        return Transition((state, age), seen, seen, state.reward, terminated, truncated, info)

    def _repeated(self, first: Any, action: Any) -> Any:
        """Repeat an action until the episode ends, and sum the rewards."""

        def once(carried: tuple[Any, Array, Array], _: None) -> tuple[Any, None]:
            before, total, is_over = carried
            # Brax's envs change the dicts of the state that they are given.
            after = self._step(jax.tree.map(lambda each: each, before), action)
            kept = jax.tree.map(lambda old, new: jnp.where(is_over, old, new), before, after)
            return (kept, total + jnp.where(is_over, 0, after.reward), kept.done > 0), None

        start = first, jnp.zeros_like(first.reward), jnp.array(False)
        (last, total, _), _ = jax.lax.scan(once, start, length=self._repeats)
        return last.replace(reward=total)
