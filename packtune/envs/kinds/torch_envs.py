"""The kind of a `TorchEnv`, built in or the user's. Examining one does not import torch."""

from dataclasses import replace
from typing import Any

from packtune.envs.building.builder import Maker, constructor_of
from packtune.envs.building.constructors import EnvContext, WorkerIndex, with_keywords
from packtune.envs.builtin.classic_control import ENV_CLASSES
from packtune.envs.inspection.examining import building
from packtune.envs.kinds.vectors import VectorKind
from packtune.envs.spaces.facts import Spaces, facts_of, spaces_of
from packtune.envs.torch_env import TorchEnv
from packtune.hyperparameters.env_facts import EnvFacts, EnvTiming


class TorchKind(VectorKind):
    """The fused engine steps it on the training device. All else steps it as a vector env."""

    takes_wrappers = False
    why_no_info = "a TorchEnv has no info, so it gives no metrics"

    @staticmethod
    def owns_name(reference: str) -> bool:
        return reference in ENV_CLASSES

    def recognises(self, maker: Maker) -> bool:
        return isinstance(maker, type) and issubclass(maker, TorchEnv)

    def maker(self) -> Maker:
        return ENV_CLASSES.get(self.env.reference) or super().maker()

    def torch_env(self) -> TorchEnv:
        return with_keywords(constructor_of(self.maker()), EnvContext(self.env.settings))

    def spaces(self) -> Spaces:
        return spaces_of(self.torch_env())

    def vector(self, count: int, threads: int = 1, worker: WorkerIndex | None = None) -> Any:
        from packtune.envs.stepping.torch_batch import VectorTorchEnv

        return VectorTorchEnv(self.torch_env(), count)

    def examine(self, stall_seconds: float, ask_lives: bool) -> EnvFacts:
        with building():
            built = self.torch_env()
            facts = facts_of(*spaces_of(built))
        facts = replace(facts, needs_gpu=built.needs_gpu, torch_calls=built.torch_calls)
        return replace(facts, is_torch=True, is_vector=True, steps_jointly=True)

    def timing(self) -> EnvTiming:
        """Its steps are left untimed, since importing torch takes seconds."""
        limit = self.torch_env().max_episode_steps
        return EnvTiming(episode_steps=limit) if limit else EnvTiming()
