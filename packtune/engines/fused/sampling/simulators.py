"""The sampler for a simulator, whose steps can be neither recorded nor repeated."""

from typing import Any

from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.sampling.in_torch import StepSampler


class SimulatorSampler(StepSampler):
    """Calls the simulator between the policy's steps. On a GPU, each of those is a CUDA graph."""

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return bool(source.facts.simulation)
