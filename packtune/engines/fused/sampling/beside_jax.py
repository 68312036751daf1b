"""The sampler for a JAX env on a GPU."""

from typing import Any

from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.jax_sources import DeviceJaxSource
from packtune.engines.fused.sampling.in_torch import StepSampler


class JaxSampler(StepSampler):
    """Replays the policy's CUDA graph and calls JAX in turn, since no graph can hold XLA's work."""

    keeps_envs_in_state = True

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return isinstance(source, DeviceJaxSource)
