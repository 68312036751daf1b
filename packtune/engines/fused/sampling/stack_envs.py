"""Chooses a stack's envs: a `TorchEnv` on the device, or Gymnasium's on the host."""

from packtune.engines.fused.draws import Draws
from packtune.engines.fused.sampling.device_envs import DeviceEnvs
from packtune.engines.fused.sampling.host_envs import HostEnvs
from packtune.engines.fused.sampling.steps import StackEnvs
from packtune.envs.building import EnvBuilder
from packtune.envs.flat import call_env
from packtune.envs.granted_gpu import granted_device
from packtune.envs.stalls import StallWatch
from packtune.search_spaces.configs import Run


def stack_envs(run: Run, count: int, draws: Draws, watch: StallWatch) -> StackEnvs:
    """`count` envs for each run of a stack of runs like this one, on the device of `draws`."""
    builder = EnvBuilder(run.env)
    if env := call_env(watch, "", builder.torch_env):
        granted_device(env.needs_gpu)
        return DeviceEnvs(env, run.params.model, count, draws, watch)
    return HostEnvs(builder, run.params, count, draws.device, watch)
