"""Builds a run's env, in any process."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import AutoresetMode, VectorEnv

from packtune import user_code
from packtune.envs import arcade
from packtune.envs.builtin import ENV_CLASSES
from packtune.envs.constructors import EnvContext, WorkerIndex, construct, parameters_of
from packtune.envs.torch_env import TorchEnv
from packtune.errors import BadInput, suggestion
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.spec import Spec


def env_of(spec: Spec, settings: Mapping[str, Any]) -> RunEnv:
    """The env of a spec that has one, with this `env_config`, neither built nor examined."""
    (name,), wrappers = spec.envs, tuple(spec.wrappers)
    registered = None if arcade.is_arcade(name) else gym.registry.get(name)
    return RunEnv(name, spec.folder, settings, registered, wrappers, spec.objects, spec.all_metrics)


def autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class EnvBuilder:
    """Builds a run's env under its own settings: a single copy, a vector env or a `TorchEnv`."""

    def __init__(self, env: RunEnv) -> None:
        self.env, self.reference, self.facts = env, env.reference, env.facts

    def _settings(self) -> dict[str, Any]:
        """A copy, because an id hashes the settings and a constructor may change them."""
        return copy.deepcopy(dict(self.env.settings))

    def load(self, reference: str) -> Any:
        """The class or function that a reference names, or that was passed in its place."""
        if reference in self.env.objects:
            return self.env.objects[reference]
        if reference.startswith("__main__:") or "<" in reference:
            raise BadInput(
                f"{reference} was passed to packtune.run as an object; only that program has it"
            )
        return user_code.load_attribute(reference, self.env.folder)

    def maker(self) -> EnvSpec | Callable[..., Any]:
        """Find the env's class, function or Gymnasium entry. Raises BadInput if there is none."""
        if arcade.is_arcade(self.reference):
            arcade.require(self.reference)
            return arcade.ArcadeEnvs
        if self.reference in ENV_CLASSES:
            return ENV_CLASSES[self.reference]
        if self.env.registered:
            return self.env.registered
        if self.reference.endswith(".py"):
            raise BadInput(f"name the env's class too, as in '{self.reference}:MyEnv'")
        where, _, name = self.reference.rpartition(":")
        if where and (name.isidentifier() or "<" in name or self.reference in self.env.objects):
            return self.load(self.reference)
        if where:
            user_code.load_module(self.reference, self.env.folder)
        if name not in gym.registry:
            hint = arcade.naming_hint(name) or suggestion(name, gym.registry)
            raise BadInput(f"unknown env '{name}'; {hint}")
        return gym.registry[name]

    def constructor(self) -> Callable[..., Any]:
        """The class or function that gets the `env_config`."""
        maker = self.maker()
        entry: Any = maker
        if isinstance(maker, EnvSpec):
            entry = maker.entry_point or maker.vector_entry_point
        return load_env_creator(entry) if isinstance(entry, str) else entry

    def torch_env(self) -> TorchEnv | None:
        """Build the env if it is a `TorchEnv`. Returns None for any other kind."""
        maker = self.maker()
        is_torch = isinstance(maker, type) and issubclass(maker, TorchEnv)
        return maker(**self._settings()) if is_torch else None  # type: ignore[operator]

    def single(self, worker: WorkerIndex | None = None, position: int = 0) -> gym.Env[Any, Any]:
        """Build one Gymnasium env, in its wrappers."""
        maker = self.maker()
        context = EnvContext(self._settings(), worker or WorkerIndex(), position)
        if isinstance(maker, EnvSpec):
            make = functools.partial(gym.make, maker, disable_env_checker=True)
            return self._wrapped(construct(self.constructor(), context, make, maker.kwargs))
        env = construct(maker, context)
        if isinstance(env, VectorEnv):
            env.close()
            raise BadInput("it gives a vector env, so it must take the keyword num_envs")
        if not isinstance(env, gym.Env):
            kind = type(env)
            raise TypeError(
                "expected a gymnasium.Env, a gymnasium.vector.VectorEnv or a TorchEnv; got a "
                f"{kind.__name__}, which derives from {kind.__mro__[-2].__module__}."
                f"{kind.__mro__[-2].__name__}"
            )
        return self._wrapped(env)

    def _wrapped(self, env: Any) -> Any:
        try:
            for wrapper in self.env.wrappers:
                wrapped = self.load(wrapper.use)(env, **copy.deepcopy(wrapper.settings))
                if not isinstance(wrapped, gym.Env | VectorEnv):
                    raise BadInput(f"the wrapper {wrapper.use} returned no env")
                env = wrapped
        except BaseException:
            env.close()
            raise
        return env

    def vector(self, count: int, threads: int = 1, worker: WorkerIndex | None = None) -> Any:
        """Build the env's own vector form, or return None where copies of it are to be used."""
        if arcade.is_arcade(self.reference):
            games = arcade.ArcadeEnvs(self.reference, self.env.settings, count)
            games.threads = threads
            return games
        if torch_env := self.torch_env():
            from packtune.envs.torch_batch import VectorTorchEnv

            return VectorTorchEnv(torch_env, count)
        maker = self.maker()
        if isinstance(maker, EnvSpec):
            return self._registered_vector(maker, count)
        is_vector_class = isinstance(maker, type) and issubclass(maker, VectorEnv)
        if not is_vector_class and (
            isinstance(maker, type) or "num_envs" not in parameters_of(maker)
        ):
            return None
        settings = self._settings() | {"num_envs": count}
        envs = construct(maker, EnvContext(settings, worker or WorkerIndex(), 0))
        if not isinstance(envs, VectorEnv):
            envs.close()
            return None
        if "num_envs" in self.env.settings:
            envs.close()
            raise BadInput("env_config.num_envs is set by num_envs_per_env_runner, under params")
        return self._wrapped(envs)

    def _registered_vector(self, spec: EnvSpec, count: int) -> Any:
        """An id with both forms gets copies wherever its vector form could differ from them."""
        make = functools.partial(
            gym.make_vec, dataclasses.replace(spec), count, "vector_entry_point", **self._settings()
        )
        if spec.entry_point is None:
            return self._wrapped(make())
        if not spec.vector_entry_point or spec.additional_wrappers or self.env.wrappers:
            return None
        if str(spec.vector_entry_point).startswith("ale_py"):
            # ale-py's vector env preprocesses frames, so it differs from this id's single env.
            return None
        try:
            envs = make()
        except TypeError:
            return None
        if autoreset_mode(envs) == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def sample(self) -> Any:
        """One env in the form in which it trains, to read its spaces. The caller closes it."""
        envs = self.vector(1)
        return self.single() if envs is None else envs
