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
from packtune.search_spaces.rules import EnvFacts
from packtune.sweeps import user_code
from packtune.sweeps.envs import classic_control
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
        return EnvSource(reference, folder, gym.registry.get(reference))

    def maker(self) -> EnvSpec | Callable[..., Any]:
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
            raise BadInput(f"unknown env '{name}'; {nearest(name, gym.registry)}")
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

    def vector(self, env_config: EnvConfig, count: int) -> VectorEnv[Any, Any, Any]:
        """`count` envs that reset on the step after an episode's last."""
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

    def facts(self, env_config: EnvConfig) -> EnvFacts:
        """Build the env once and read its spaces."""
        try:
            with warnings.catch_warnings(action="ignore"):
                env = self.torch_env(env_config) or self.single(env_config)
            observations, actions = env.observation_space, env.action_space
            if isinstance(env, gym.Env):
                env.close()
        except BadInput:
            raise
        except Exception as error:
            raise EnvDoesNotBuild(f"building the env raised {cause(error)}") from error
        if not observations.is_np_flattenable:
            raise BadInput(f"its observations cannot be flattened to a vector: {observations}")
        return facts_of(observations, actions, getattr(env, "needs_gpu", False))


def facts_of(
    observations: gym.Space[Any], actions: gym.Space[Any], needs_gpu: bool = False
) -> EnvFacts:
    size = gym.spaces.flatdim(observations)
    if isinstance(actions, gym.spaces.Discrete):
        return EnvFacts(size, "discrete", int(actions.n), needs_gpu)
    if isinstance(actions, gym.spaces.Box) and actions.low.dtype.kind == "f":
        return EnvFacts(size, "continuous", math.prod(actions.shape), needs_gpu)
    return EnvFacts(size, "other", gym.spaces.flatdim(actions), needs_gpu)
