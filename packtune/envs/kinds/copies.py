"""The kind of a plain Gymnasium env, of which a run steps several copies in turn."""

import functools
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from packtune.envs.building.builder import Maker, constructor_of, registered_keywords, wrapped
from packtune.envs.building.constructors import EnvContext, WorkerIndex, construct
from packtune.envs.inspection.examining import building, facts_from_play
from packtune.envs.kinds.base import EnvKind, StepOneRun, UnknownEnv
from packtune.envs.simulators.groups import attribute, single_spaces
from packtune.envs.stepping.copies import Copies
from packtune.envs.stepping.run_envs import EnvsWanted, SavedEnvs
from packtune.errors import BadInput, place_of_definition
from packtune.hyperparameters.env_facts import EnvFacts


class CopiesKind(EnvKind):
    """Takes every env that no other kind recognises, and refuses what is no Gymnasium env."""

    def recognises(self, maker: Maker) -> bool:
        return True

    def sample(self, worker: WorkerIndex | None = None, position: int = 0) -> gym.Env[Any, Any]:
        """Build the copy at this position of a run, in its wrappers."""
        maker, context = self.maker(), EnvContext(self.env.settings, worker, position)
        if isinstance(maker, EnvSpec):
            make = functools.partial(gym.make, maker, disable_env_checker=True)
            built = construct(constructor_of(maker), context, make, registered_keywords(maker))
            return wrapped(self.env, built)
        built = construct(maker, context)
        is_batched = single_spaces(built) and (attribute(built, "num_envs") or 1) > 1
        if isinstance(built, VectorEnv) or (is_batched and not self.env.wrappers):
            built.close()
            raise BadInput(
                "it gives a vector env, so it must take the keyword num_envs"
                + place_of_definition(maker)
            )
        if not isinstance(built, gym.Env):
            raise UnknownEnv(built, maker)
        return wrapped(self.env, built)

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        with closing(WorkerIndex()) as worker:
            with building():
                built = self.sample(worker)
            return facts_from_play(built, worker, self.sample, stall_seconds)

    def open(
        self, wanted: EnvsWanted, saved: Sequence[SavedEnvs] | None, positions: range
    ) -> Copies:
        return Copies(self.env, self.sample, wanted, positions, saved)

    def stepper(self, first: Copies, actions: np.ndarray) -> StepOneRun:
        """Decodes the actions of all runs at once, since a run often has only one env."""
        runs, count = actions.shape[:2]
        decoded = first.decoder.each(actions.reshape(runs * count, -1))
        return lambda envs, row, out: envs.play(decoded, row * count, out)
