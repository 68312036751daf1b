"""A spec's `env`, as a recipe from which any process builds it."""

import dataclasses
import inspect
import math
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorEnv

from packtune.errors import BadInput, cause, nearest
from packtune.search_spaces.env_facts import EnvFacts
from packtune.sweeps import user_code
from packtune.sweeps.envs import arcade, classic_control
from packtune.sweeps.envs.torch_env import TorchEnv

EnvConfig = Mapping[str, Any]
ENV_CLASSES: dict[str, type[TorchEnv]] = {
    "packtune/GpuCartPole-v0": classic_control.GpuCartPole,
    "packtune/CartPole-v1": classic_control.TorchCartPole,
    "packtune/Pendulum-v1": classic_control.TorchPendulum,
    "packtune/Acrobot-v1": classic_control.TorchAcrobot,
}

for _id in ENV_CLASSES:
    gym.register(
        _id,
        entry_point="packtune.sweeps.envs.torch_batch:make_single",
        vector_entry_point="packtune.sweeps.envs.torch_batch:make_vector",
        kwargs={"env_id": _id},
    )


class EnvDoesNotBuild(BadInput):
    """The env's code was found, and its constructor raised."""


@dataclass(frozen=True)
class EnvSource:
    """`registered` carries an env that the driver's program registered to workers that did not."""

    reference: str
    folder: Path
    registered: EnvSpec | None = None

    @staticmethod
    def find(reference: str, folder: Path) -> "EnvSource":
        registered = None if arcade.is_arcade(reference) else gym.registry.get(reference)
        return EnvSource(reference, folder, registered)

    def maker(self) -> EnvSpec | Callable[..., Any]:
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
            hint = arcade.naming_hint(name) or nearest(name, gym.registry)
            raise BadInput(f"unknown env '{name}'; {hint}")
        return gym.registry[name]

    def torch_env(self, env_config: EnvConfig) -> TorchEnv | None:
        """The env's batched torch form, if that is how it is written."""
        maker = self.maker()
        is_torch = isinstance(maker, type) and issubclass(maker, TorchEnv)
        return maker(**env_config) if is_torch else None  # type: ignore[operator]

    def single(self, env_config: EnvConfig) -> gym.Env[Any, Any]:
        maker = self.maker()
        if isinstance(maker, EnvSpec):
            return gym.make(maker, disable_env_checker=True, **env_config)
        names = list(inspect.signature(maker).parameters)
        # RLlib's envs take their settings as one dict, Gymnasium's as keywords.
        as_dict = names in (["config"], ["env_config"]) and names[0] not in env_config
        env = maker(dict(env_config)) if as_dict else maker(**env_config)
        if not isinstance(env, gym.Env):
            raise TypeError(f"expected a gymnasium.Env or a TorchEnv; got a {type(env).__name__}")
        return env

    def vector(
        self, env_config: EnvConfig, count: int, threads: int = 1
    ) -> VectorEnv[Any, Any, Any]:
        """`count` envs that reset on the step after an episode's last."""
        if arcade.is_arcade(self.reference):
            games = arcade.ArcadeEnvs(self.reference, env_config, count)
            games.threads = threads
            return games
        if torch_env := self.torch_env(env_config):
            from packtune.sweeps.envs.torch_batch import VectorTorchEnv

            return VectorTorchEnv(torch_env, count)
        if native := self._native(env_config, count):
            return native
        envs = SyncVectorEnv([lambda: self.single(env_config)] * count, copy=False)
        envs.env_fns = []  # Never called again, and a checkpoint should hold none of our classes.
        return envs

    def _native(self, env_config: EnvConfig, count: int) -> VectorEnv[Any, Any, Any] | None:
        """The env's own vector form, where it has one that takes these settings."""
        spec = self.maker()
        if not isinstance(spec, EnvSpec) or not spec.vector_entry_point or spec.additional_wrappers:
            return None
        if str(spec.vector_entry_point).startswith("ale_py"):
            return None  # That one preprocesses, so it is another env than this id's single form.
        try:
            envs = gym.make_vec(
                dataclasses.replace(spec), count, "vector_entry_point", **env_config
            )
        except TypeError:
            if spec.entry_point is None:
                raise
            return None
        if envs.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP) == AutoresetMode.NEXT_STEP:
            return envs
        envs.close()
        return None

    def facts(self, env_config: EnvConfig, ask_lives: bool = False) -> EnvFacts:
        """Build the env once and read its spaces. Only to ask for lives is it reset."""
        threaded, lives = arcade.is_arcade(self.reference), False
        try:
            with warnings.catch_warnings(action="ignore"):
                env: Any = self.vector(env_config, 1) if threaded else self.torch_env(env_config)
                env = env or self.single(env_config)
            observations, actions = spaces_of(env)
            if not isinstance(env, TorchEnv):
                lives = ask_lives and "lives" in env.reset(seed=0)[1]
                env.close()
        except BadInput:
            raise
        except Exception as error:
            raise EnvDoesNotBuild(f"building the env raised {cause(error)}") from error
        if not observations.is_np_flattenable:
            raise BadInput(f"its observations cannot be flattened to a vector: {observations}")
        facts, needs_gpu = facts_of(observations, actions), getattr(env, "needs_gpu", False)
        return dataclasses.replace(facts, needs_gpu=needs_gpu, lives=lives, threaded=threaded)


def spaces_of(env: Any) -> tuple[gym.Space[Any], gym.Space[Any]]:
    """The observation and action space of one env, also where `env` is a vector of them."""
    if isinstance(env, VectorEnv):
        return env.single_observation_space, env.single_action_space
    return env.observation_space, env.action_space


def facts_of(observations: gym.Space[Any], actions: gym.Space[Any]) -> EnvFacts:
    size = gym.spaces.flatdim(observations)
    box = observations if isinstance(observations, gym.spaces.Box) else None
    seen: dict[str, Any] = {"shape": (size,)}
    if box is not None:
        seen = {"shape": box.shape or (size,), "uint8": bool(box.dtype == "uint8")}
    if isinstance(actions, gym.spaces.Discrete):
        return EnvFacts(size, "discrete", int(actions.n), **seen)
    if isinstance(actions, gym.spaces.Box) and actions.low.dtype.kind == "f":
        return EnvFacts(size, "continuous", math.prod(actions.shape), **seen)
    return EnvFacts(size, "other", gym.spaces.flatdim(actions), **seen)
