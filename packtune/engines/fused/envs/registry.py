"""The sources of a stack's envs, and the choice among them."""

from packtune.engines.fused.agents.simulators import VmasSource
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.host_envs import HostSource
from packtune.engines.fused.envs.jax_sources import DeviceJaxSource, JaxSource
from packtune.engines.fused.envs.simulators import SimulatorSource
from packtune.engines.fused.envs.torch_envs import TorchEnvSource
from packtune.envs.stepping.stalls import StallWatch
from packtune.search_spaces.configs import Run

ENV_SOURCES: list[type[EnvSource]] = [
    VmasSource,
    SimulatorSource,
    DeviceJaxSource,
    JaxSource,
    TorchEnvSource,
    HostSource,
]
"""A stack takes the first that suits it."""


def choose_env_source(run: Run, runs: int, watch: StallWatch) -> EnvSource:
    return next(each for each in ENV_SOURCES if each.suits(run))(run, runs, watch)
