"""Builds a run's env, in any process."""

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from packtune import user_code
from packtune.algorithms.env_facts import EnvFacts
from packtune.envs import arcade
from packtune.envs.builtin import ENV_CLASSES
from packtune.envs.spaces import facts_of, spaces_of
from packtune.envs.torch_env import TorchEnv
from packtune.errors import BadInput, describe_error, suggestion
from packtune.search_spaces.configs import RunEnv


class EnvDoesNotBuild(BadInput):
    """The env's code was found, and its constructor raised."""


def find_env(reference: str, folder: Path, settings: Mapping[str, Any] | None = None) -> RunEnv:
    """Turn a spec's `env` into a `RunEnv`, without building or examining the env."""
    registered = None if arcade.is_arcade(reference) else gym.registry.get(reference)
    return RunEnv(reference, folder, settings or {}, registered=registered)


class EnvBuilder:
    """Builds a run's env under its own settings, in whichever form the caller needs."""

    def __init__(self, env: RunEnv) -> None:
        self.reference, self.folder, self.settings = env.reference, env.folder, env.settings
        self.registered: EnvSpec | None = env.registered

    def maker(self) -> EnvSpec | Callable[..., Any]:
        """Find the env's class, function or Gymnasium entry. Raises BadInput if there is none."""
        if arcade.is_arcade(self.reference):
            arcade.require(self.reference)
            return arcade.ArcadeEnvs
        if self.reference in ENV_CLASSES:
            return ENV_CLASSES[self.reference]
        if self.registered:
            return self.registered
        if self.reference.endswith(".py"):
            raise BadInput(f"name the env's class too, as in '{self.reference}:MyEnv'")
        where, _, name = self.reference.rpartition(":")
        if where and name.isidentifier():
            return user_code.load_attribute(self.reference, self.folder)
        if where:
            user_code.load_module(self.reference, self.folder)
        if name not in gym.registry:
            hint = arcade.naming_hint(name) or suggestion(name, gym.registry)
            raise BadInput(f"unknown env '{name}'; {hint}")
        return gym.registry[name]

    def torch_env(self) -> TorchEnv | None:
        """Build the env if it is a `TorchEnv`. Returns None for any other kind."""
        maker = self.maker()
        is_torch = isinstance(maker, type) and issubclass(maker, TorchEnv)
        return maker(**self.settings) if is_torch else None  # type: ignore[operator]

    def single(self) -> gym.Env[Any, Any]:
        """Build one Gymnasium env."""
        maker = self.maker()
        if isinstance(maker, EnvSpec):
            return gym.make(maker, disable_env_checker=True, **self.settings)
        names = list(inspect.signature(maker).parameters)
        # RLlib's envs take their settings as one dict, Gymnasium's as keywords.
        as_dict = names in (["config"], ["env_config"]) and names[0] not in self.settings
        env = maker(dict(self.settings)) if as_dict else maker(**self.settings)
        if not isinstance(env, gym.Env):
            raise TypeError(f"expected a gymnasium.Env or a TorchEnv; got a {type(env).__name__}")
        return env

    def vector(self, count: int, threads: int = 1) -> VectorEnv[Any, Any, Any]:
        """Build a vector of `count` envs. Each resets on the step after its episode ends."""
        if arcade.is_arcade(self.reference):
            games = arcade.ArcadeEnvs(self.reference, self.settings, count)
            games.threads = threads
            return games
        if torch_env := self.torch_env():
            from packtune.envs.torch_batch import VectorTorchEnv

            return VectorTorchEnv(torch_env, count)
        if native := self._native(count):
            return native
        envs = SyncVectorEnv([lambda: self.single()] * count, copy=False)
        envs.env_fns = []  # Never called again, and a checkpoint should hold none of our classes.
        return envs

    def _native(self, count: int) -> VectorEnv[Any, Any, Any] | None:
        """The env's own vector form, where it has one that takes these settings."""
        spec = self.maker()
        if not isinstance(spec, EnvSpec) or not spec.vector_entry_point or spec.additional_wrappers:
            return None
        if str(spec.vector_entry_point).startswith("ale_py"):
            # ale-py's vector env preprocesses frames, so it differs from this id's single env.
            return None
        try:
            envs = gym.make_vec(
                dataclasses.replace(spec), count, "vector_entry_point", **self.settings
            )
        except TypeError:
            if spec.entry_point is None:
                raise
            return None
        if envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def examine(self, ask_lives: bool = False) -> EnvFacts:
        """Find the `EnvFacts` that planning needs, by building the env once.

        The env is reset only with `ask_lives`, to see whether its `info` counts lives.
        """
        threaded, lives = arcade.is_arcade(self.reference), False
        try:
            with warnings.catch_warnings(action="ignore"):
                env: Any = self.vector(1) if threaded else self.torch_env()
                env = env or self.single()
            observations, actions = spaces_of(env)
            if not isinstance(env, TorchEnv):
                lives = ask_lives and "lives" in env.reset(seed=0)[1]
                env.close()
        except BadInput:
            raise
        except (Exception, SystemExit) as error:
            raise EnvDoesNotBuild(f"building the env raised {describe_error(error)}") from error
        if not observations.is_np_flattenable:
            raise BadInput(f"its observations cannot be flattened to a vector: {observations}")
        facts, needs_gpu = facts_of(observations, actions), getattr(env, "needs_gpu", False)
        facts = dataclasses.replace(facts, is_torch=isinstance(env, TorchEnv))
        return dataclasses.replace(facts, needs_gpu=needs_gpu, lives=lives, threaded=threaded)
