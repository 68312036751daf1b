"""The ways to sample, and the choice among them."""

from typing import Any

from packtune.engines.fused.agents.greedy import GreedyAgents, GreedyGames
from packtune.engines.fused.agents.lockstep import GreedyLockstep, LockstepSampler
from packtune.engines.fused.agents.sampler import AgentSampler, SelfPlaySampler
from packtune.engines.fused.algorithms.base import Learner
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.rounds.samplers import (
    CpuRoundSampler,
    HalvedRoundSampler,
    RoundSampler,
)
from packtune.engines.fused.sampling.base import StackSampler
from packtune.engines.fused.sampling.beside_gpu import CpuSampler, HalvedSampler
from packtune.engines.fused.sampling.beside_jax import JaxSampler
from packtune.engines.fused.sampling.greedy import GreedyAgent, GreedyPlay
from packtune.engines.fused.sampling.in_kernel import KernelSampler, ReplayKernelSampler
from packtune.engines.fused.sampling.in_torch import DeviceSampler, StepSampler
from packtune.engines.fused.sampling.simulators import SimulatorSampler

SAMPLERS: list[type[StackSampler]] = [
    LockstepSampler,
    SelfPlaySampler,
    AgentSampler,
    CpuRoundSampler,
    HalvedRoundSampler,
    RoundSampler,
    SimulatorSampler,
    JaxSampler,
    DeviceSampler,
    CpuSampler,
    HalvedSampler,
    KernelSampler,
    ReplayKernelSampler,
    StepSampler,
]
"""A stack takes the first that suits it."""
GREEDY_PLAYS: list[type[GreedyPlay]] = [GreedyLockstep, GreedyGames, GreedyAgents, GreedyAgent]
"""An evaluation takes the first that suits it."""


def choose_sampler(algorithm: Learner[Any], source: EnvSource) -> StackSampler:
    kind: Any = next(each for each in SAMPLERS if each.suits(algorithm, source))
    return kind(algorithm, source)


def choose_greedy_play(algorithm: Learner[Any], source: EnvSource, envs: int) -> GreedyPlay:
    kind: Any = next(each for each in GREEDY_PLAYS if each.suits(algorithm))
    return kind(algorithm, source, envs)
