"""Chooses a stack's envs: a `TorchEnv` on the device, or Gymnasium's on the host."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import torch

from packtune.engines.fused.draws import Draws
from packtune.engines.fused.sampling.device_envs import DeviceEnvs
from packtune.engines.fused.sampling.host_envs import HostEnvs
from packtune.engines.fused.sampling.steps import InfoDefaults, StackEnvs
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import call_env
from packtune.envs.granted_gpu import granted_device
from packtune.envs.kinds.registry import kind_of
from packtune.envs.processes.host import EnvProcesses
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.hosts import EnvHost, InProcess
from packtune.envs.stepping.stalls import StallWatch
from packtune.resources.bundles import env_processes
from packtune.search_spaces.configs import Run


class EnvSource:
    """Builds the envs of a stack, for training and for evaluation, and owns any env processes.

    `run` is one of the stack's runs, and `runs` their number.
    """

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        self.run, self._runs, self.watch = run, runs, watch
        kind, mask = kind_of(run.env), mask_of(run.env)
        self._host: EnvHost = InProcess(run.env, watch)
        self._torch_env = call_env(watch, "", kind.torch_env, mask=mask)
        self.on_device = self._torch_env is not None
        self.metrics = () if self.on_device else run.env.metrics
        self.agent_spaces = list(call_env(watch, "", kind.agent_spaces, mask=mask).values())
        if env := self._torch_env:
            granted_device(env.needs_gpu)
            self.action_space: gym.Space[Any] = env.action_space
            self.facts = facts_of(env.observation_space, env.action_space)
            return
        # Read again, since the driver only guesses the spaces of an env that it cannot build.
        observations, actions = call_env(watch, "", kind.spaces, mask=mask)
        self.action_space, self.facts = actions, facts_of(observations, actions, run.env.facts)
        if processes := env_processes(run, runs):
            self._host = EnvProcesses(replace(run.env, facts=self.facts), processes, watch.seconds)

    def like(self, run: Run) -> "EnvSource":
        """A second source for the same stack, which builds this run's env instead."""
        return EnvSource(run, self._runs, self.watch)

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> StackEnvs:
        """`count` envs for each run, on the device of `draws`. `info` joins the stack's state."""
        params = self.run.params
        if self._torch_env:
            return DeviceEnvs(self._torch_env, self.facts, params, count, info, draws, self.watch)
        return HostEnvs(self._host, self.facts, params, count, info, draws.device)

    def rows(self, count: int, features: int, info: InfoDefaults) -> HostEnvs:
        """`count` envs on the host whose observations are `features` floats, whatever the net."""
        facts = self.facts.seeing((features,))
        return HostEnvs(self._host, facts, self.run.params, count, info, torch.device("cpu"))

    def close(self) -> None:
        self._host.close()
