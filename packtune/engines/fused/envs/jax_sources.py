"""The sources of gymnax's and Brax's envs. JAX is imported only once one is built."""

from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import InfoDefaults, StackEnvs
from packtune.engines.process_facts import takes_gpu_path
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import call_unwatched
from packtune.envs.granted_gpu import granted_device
from packtune.envs.kinds.jax_envs import JaxKind
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.stalls import StallWatch
from packtune.search_spaces.configs import Run


class JaxSource(EnvSource):
    """For a stack on the CPU, where a run's bits do not depend on the others."""

    @staticmethod
    def suits(run: Run) -> bool:
        return run.env.facts.is_jax

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        super().__init__(run, runs, watch)
        kind = kind_of(run.env)
        assert isinstance(kind, JaxKind)
        self._env = call_unwatched(watch, kind.traced, mask=mask_of(run.env))
        observations, self.action_space = self._env.spaces
        self.facts = facts_of(observations, self.action_space, run.env.facts)

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> StackEnvs:
        from packtune.engines.fused.envs.jax_envs import CpuJaxEnvs

        return CpuJaxEnvs(self, self._env, count, info)


class DeviceJaxSource(JaxSource):
    """For a stack on a GPU. Its envs are one batch, by whose size XLA may round."""

    on_device = needs_one_size = True

    @staticmethod
    def suits(run: Run) -> bool:
        return run.env.facts.is_jax and takes_gpu_path(granted_device().type == "cuda")

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> StackEnvs:
        from packtune.engines.fused.envs.jax_envs import DeviceJaxEnvs

        return DeviceJaxEnvs(self, self._env, count, info, draws.device)
