"""The kind of a Gymnasium vector env, which holds all of a run's envs in one object."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode, VectorEnv

from packtune.envs.building.builder import Maker, constructor_of, registered_keywords, wrapped
from packtune.envs.building.constructors import EnvContext, WorkerIndex, construct, with_keywords
from packtune.envs.building.keywords import parameters_of
from packtune.envs.inspection.examining import building, facts_from_play
from packtune.envs.kinds.base import EnvKind, UnknownEnv
from packtune.envs.kinds.copies import CopiesKind
from packtune.envs.simulators.groups import attribute, single_spaces
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs
from packtune.envs.stepping.vectors import Vector, VectorGroups, autoreset_mode
from packtune.errors import BadInput, is_out_of_memory
from packtune.hyperparameters.env_facts import EnvFacts


class VectorKind(EnvKind):
    """The base of all kinds that can give a run's envs as one Gymnasium vector env.

    A subclass says which envs are its own, and defines `vector`. Examining, stepping and saving
    then come from here.
    """

    @abstractmethod
    def vector(self, count: int, threads: int = 1, worker: WorkerIndex | None = None) -> Any:
        """Build `count` envs as one vector env, in its wrappers. None where copies must be used."""

    @property
    def _sample_size(self) -> int:
        return 1 if self.takes_any_count else self.env.count

    def sample(self) -> Any:
        envs = self.vector(self._sample_size)
        return CopiesKind(self.env).sample() if envs is None else envs

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        size = self._sample_size
        with closing(WorkerIndex()) as worker:
            with building(f"; it was given num_envs={size}, which num_envs_per_env_runner sets"):
                envs = self.vector(size, worker=worker)
            if envs is not None:
                return facts_from_play(envs, worker, self.sample, stall_seconds)
        return replace(CopiesKind(self.env).examine(stall_seconds, ask_lives), kind=CopiesKind)

    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> Vector | VectorGroups:
        """An evaluation may want a size that the env refuses. It gets groups of training's size."""
        try:
            return Vector(self.env, self.vector, wanted, saved)
        except Exception as error:
            if saved or self._sample_size in (1, wanted.count) or is_out_of_memory(error):
                raise
        return VectorGroups(self.env, self.vector, wanted)


class GymnasiumVectorKind(VectorKind):
    """A `VectorEnv` class, a function that takes `num_envs`, or an id with a vector entry point.

    For the last two, only building shows whether the vector form can be used. If it cannot, the env
    is handed on to `CopiesKind`.
    """

    def recognises(self, maker: Maker) -> bool:
        if isinstance(maker, type):
            return issubclass(maker, VectorEnv)
        if not isinstance(maker, EnvSpec):
            return "num_envs" in parameters_of(maker)
        # An id with both forms gets copies wherever its vector form could differ from them.
        # That of ale-py does: it preprocesses frames.
        entry = maker.vector_entry_point
        differs = maker.additional_wrappers or self.env.wrappers or str(entry).startswith("ale_py")
        return maker.entry_point is None or bool(entry and not differs)

    def vector(self, count: int, threads: int = 1, worker: WorkerIndex | None = None) -> Any:
        maker, context = self.maker(), EnvContext(self.env.settings, worker)
        if isinstance(maker, EnvSpec):
            return self._registered_vector(maker, count, context)
        context["num_envs"] = count
        envs = construct(maker, context)
        if not isinstance(envs, gym.Env | VectorEnv):
            raise UnknownEnv(envs, maker)
        if not isinstance(envs, VectorEnv):
            is_batched = count > 1 and single_spaces(envs) and attribute(envs, "num_envs") == count
            envs.close()
            if is_batched:
                raise BadInput(
                    "it is a gymnasium.Env that steps several envs at once, which only one that "
                    "gives tensors may be; derive it from gymnasium.vector.VectorEnv"
                )
            return None
        if "num_envs" in self.env.settings:
            envs.close()
            raise BadInput("env_config.num_envs is set by num_envs_per_env_runner, under params")
        return wrapped(self.env, _of_size(envs, count))

    def _registered_vector(self, spec: EnvSpec, count: int, context: EnvContext) -> Any:
        make = functools.partial(gym.make_vec, replace(spec), count, "vector_entry_point")
        if spec.entry_point is None:
            preset = registered_keywords(spec) | {"num_envs": count}
            envs = with_keywords(constructor_of(spec), context, make, preset)
            return wrapped(self.env, _of_size(envs, count))
        try:
            envs = make(**context)
        except TypeError:
            return None
        if autoreset_mode(envs) == AutoresetMode.NEXT_STEP:
            return _of_size(envs, count)
        envs.close()
        return None

    @property
    def takes_any_count(self) -> bool:
        """Gymnasium's own vector envs do. Another may need, say, an even number."""
        maker = self.maker()
        return isinstance(maker, EnvSpec) and str(maker.vector_entry_point).startswith("gymnasium.")


def _of_size(envs: Any, count: int) -> Any:
    """Check a new vector env's size. One that states none is taken to have `count` envs."""
    if not hasattr(envs, "num_envs"):
        envs.num_envs = count
    if envs.num_envs != count:
        envs.close()
        raise ValueError(f"it was asked for {count} envs, and has {envs.num_envs}")
    return envs
