"""The ways to sample, and the choice among them."""

from typing import Any

from packtune.engines.fused.algorithms.base import FusedAlgorithm
from packtune.engines.fused.sampling.base import Sampler
from packtune.engines.fused.sampling.beside_gpu import CpuSampler, HalvedSampler
from packtune.engines.fused.sampling.in_kernel import KernelSampler, ReplayKernelSampler
from packtune.engines.fused.sampling.in_torch import DeviceSampler, StepSampler
from packtune.engines.fused.sampling.stack_envs import EnvSource

SAMPLERS: list[type[Sampler]] = [
    DeviceSampler,
    CpuSampler,
    HalvedSampler,
    KernelSampler,
    ReplayKernelSampler,
    StepSampler,
]
"""A stack takes the first that suits it."""


def choose_sampler(algorithm: FusedAlgorithm[Any], source: EnvSource) -> Sampler:
    return next(each for each in SAMPLERS if each.suits(algorithm, source))(algorithm, source)
