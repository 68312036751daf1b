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
from packtune.envs.building.constructors import EnvContext, WorkerIndex, construct, with_keywords
from packtune.envs.building.ids import registered_env
from packtune.envs.building.keywords import parameters_of
from packtune.envs.builtin import arcade
from packtune.envs.builtin.registered import ENV_CLASSES
from packtune.envs.torch_env import TorchEnv
from packtune.errors import BadInput, place_of_definition
from packtune.hyperparameters.presets import PRESETS, Task
from packtune.hyperparameters.registry import params_class
from packtune.search_spaces.configs import UNEXAMINED, RunEnv
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import Mask, resolved


def env_of(spec: Spec, settings: Mapping[str, Any]) -> RunEnv:
    """The env of a spec that has one, with this `env_config`, neither built nor examined."""
    (name,), wrappers = spec.envs, tuple(spec.wrappers)
    registered = registered_entry(name)
    env = RunEnv(name, spec.folder, settings, registered, wrappers, spec.objects, spec.all_metrics)
    return dataclasses.replace(env, count=_first_count(spec))


def registered_entry(reference: str) -> EnvSpec | None:
    """Gymnasium's entry for a bare id, if this process has registered it by now."""
    return None if arcade.is_arcade(reference) else gym.registry.get(reference)


def _first_count(spec: Spec) -> int:
    """How many envs a run of the first config has, as far as that is known without the env."""
    key, algorithm = "num_envs_per_env_runner", spec.algorithms[0]
    if entry := spec.names_for(algorithm).get(key):
        return int(spec.params[entry].values[0])
    preset = PRESETS.get(spec.preset or "", {}).get(algorithm)
    values = preset(Task(UNEXAMINED, {}, None)) if preset else {}
    return int(values.get(key, params_class(algorithm).defaults().get(key, 1)))


def autoreset_mode(envs: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    return AutoresetMode(envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


class EnvBuilder:
    """Builds a run's env under its own settings: a single copy, a vector env or a `TorchEnv`."""

    def __init__(self, env: RunEnv) -> None:
        self.env, self.reference, self.facts = env, env.reference, env.facts

    @functools.cached_property
    def mask(self) -> Mask:
        """Hides the secrets among the settings of the env and its wrappers."""
        return Mask.of([dict(self.env.settings), *(each.settings for each in self.env.wrappers)])

    def _context(self, worker: WorkerIndex | None = None, position: int = 0) -> EnvContext:
        return EnvContext(self.env.settings, worker or WorkerIndex(), position)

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
        return registered_env(self.reference, self.env.folder)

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
        return with_keywords(maker, self._context()) if is_torch else None  # type: ignore[arg-type]

    def single(self, worker: WorkerIndex | None = None, position: int = 0) -> gym.Env[Any, Any]:
        """Build one Gymnasium env, in its wrappers."""
        maker, context = self.maker(), self._context(worker, position)
        if isinstance(maker, EnvSpec):
            make = functools.partial(gym.make, maker, disable_env_checker=True)
            return self._wrapped(construct(self.constructor(), context, make, _preset_of(maker)))
        env = construct(maker, context)
        if isinstance(env, VectorEnv):
            env.close()
            raise BadInput(
                "it gives a vector env, so it must take the keyword num_envs"
                + place_of_definition(maker)
            )
        if not isinstance(env, gym.Env):
            kind = type(env)
            raise TypeError(
                "expected a gymnasium.Env, a gymnasium.vector.VectorEnv or a TorchEnv; got a "
                f"{kind.__name__}, which derives from {kind.__mro__[-2].__module__}."
                f"{kind.__mro__[-2].__name__}{place_of_definition(maker)}"
            )
        return self._wrapped(env)

    def _wrapped(self, env: Any) -> Any:
        try:
            for wrapper in self.env.wrappers:
                wrap = self.load(wrapper.use)
                wrapped = wrap(env, **resolved(copy.deepcopy(wrapper.settings)))
                if not isinstance(wrapped, gym.Env | VectorEnv):
                    raise BadInput(
                        f"the wrapper {wrapper.use} returned no env{place_of_definition(wrap)}"
                    )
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
            from packtune.envs.stepping.torch_batch import VectorTorchEnv

            return VectorTorchEnv(torch_env, count)
        maker = self.maker()
        if isinstance(maker, EnvSpec):
            return self._registered_vector(maker, count, worker)
        is_vector_class = isinstance(maker, type) and issubclass(maker, VectorEnv)
        if not is_vector_class and (
            isinstance(maker, type) or "num_envs" not in parameters_of(maker)
        ):
            return None
        context = self._context(worker)
        context["num_envs"] = count
        envs = construct(maker, context)
        if not isinstance(envs, VectorEnv):
            envs.close()
            return None
        if "num_envs" in self.env.settings:
            envs.close()
            raise BadInput("env_config.num_envs is set by num_envs_per_env_runner, under params")
        return self._wrapped(_of_size(envs, count))

    def _registered_vector(self, spec: EnvSpec, count: int, worker: WorkerIndex | None) -> Any:
        """An id with both forms gets copies wherever its vector form could differ from them."""
        make = functools.partial(
            gym.make_vec, dataclasses.replace(spec), count, "vector_entry_point"
        )
        if spec.entry_point is None:
            preset = _preset_of(spec) | {"num_envs": count}
            envs = with_keywords(self.constructor(), self._context(worker), make, preset)
            return self._wrapped(_of_size(envs, count))
        if not spec.vector_entry_point or spec.additional_wrappers or self.env.wrappers:
            return None
        if str(spec.vector_entry_point).startswith("ale_py"):
            # ale-py's vector env preprocesses frames, so it differs from this id's single env.
            return None
        try:
            envs = make(**self._context())
        except TypeError:
            return None
        if autoreset_mode(envs) == AutoresetMode.NEXT_STEP:
            return _of_size(envs, count)
        envs.close()
        return None

    @property
    def takes_any_count(self) -> bool:
        """Whether its vector form is packtune's or Gymnasium's, and so comes in every size."""
        maker = self.maker()
        if isinstance(maker, EnvSpec):
            return str(maker.vector_entry_point).startswith("gymnasium.")
        return isinstance(maker, type) and issubclass(maker, TorchEnv | arcade.ArcadeEnvs)

    @property
    def sample_size(self) -> int:
        """How many envs its vector form is tried with."""
        return 1 if self.takes_any_count else self.env.count

    def sample(self) -> Any:
        """The env in the form in which it trains, to read its spaces. The caller closes it."""
        envs = self.vector(self.sample_size)
        return self.single() if envs is None else envs


def _preset_of(spec: EnvSpec) -> dict[str, Any]:
    """The keywords that an id brings with it, and the one that Gymnasium itself takes."""
    return {"max_episode_steps": spec.max_episode_steps} | spec.kwargs


def _of_size(envs: Any, count: int) -> Any:
    """A vector env that does not state its size is taken to have the one that was asked for."""
    if not hasattr(envs, "num_envs"):
        envs.num_envs = count
    if envs.num_envs != count:
        envs.close()
        raise ValueError(f"it was asked for {count} envs, and has {envs.num_envs}")
    return envs
