"""Steps a `TorchEnv` for all runs of a stack in one call, with noise from each run's own stream."""

from collections.abc import Sequence

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.draws import CountedDraws, Draws
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import InfoDefaults, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import call_env
from packtune.envs.granted_gpu import granted_device
from packtune.envs.kinds.base import EnvKind
from packtune.envs.kinds.registry import kind_of
from packtune.envs.spaces.facts import facts_of
from packtune.envs.stepping.stalls import StallWatch
from packtune.envs.stepping.torch_batch import Rows, start_rows, step_rows
from packtune.envs.torch_env import TorchEnv
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.configs import Run


class DeviceEnvs:
    """The `StackEnvs` of a `TorchEnv`, which stay on the training device.

    Such an env has no `info`, so each key has its default.
    """

    def __init__(
        self,
        env: TorchEnv,
        facts: EnvFacts,
        params: AlgorithmParams,
        count: int,
        info: InfoDefaults,
        draws: Draws,
        watch: StallWatch,
    ) -> None:
        self.facts, self._env, self._count = facts, env, count
        self._info, self._draws, self._watch = info, draws, watch
        self._dtype = torch.uint8 if params.keeps_uint8(self.facts) else torch.float32

    def open(self, member: Member) -> Arrays:
        # Always drawn on the host: a GPU's `CountedDraws` would repeat it in the first step.
        noise = self.noise_from(Draws(self._draws.device), [member], 1)[0]
        rows = call_env(self._watch, "", start_rows, self._env, noise)
        observation = call_env(self._watch, "", self._observe, rows)[0]
        state = {"observation": observation, "env_state": rows.state, "env_age": rows.age}
        arrays = {name: tensor.cpu().numpy() for name, tensor in state.items()}
        info = {name: np.stack([each] * self._count) for name, each in self._info.items()}
        return arrays | info | {"done": np.zeros(self._count, bool)}

    def reopen(self, member: Member, saved: bytes) -> None:
        """Does nothing: the stack's state tensors hold all there is to restore."""

    def save(self, member: Member) -> bytes | None:
        return b""

    def is_movable(self, member: Member) -> bool:
        return True

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """Draw the envs' noise from each run's own stream, as [steps, runs x envs, noise_size]."""
        return self.noise_from(self._draws, members, steps)

    def noise_from(self, draws: Draws, members: Sequence[Member], steps: int) -> Tensor:
        shape = steps, self._count, self._env.noise_size
        return draws.uniform(members, members[0].env_stream, *shape).transpose(0, 1).flatten(1, 2)

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None:
        self._rows = Rows(*(state[name].flatten(0, 1) for name in ("env_state", "env_age", "done")))
        self._drawn, self._constant = noise, {name: state[name].clone() for name in self._info}
        self._outcomes: list[tuple[Tensor, Tensor, Tensor]] = []

    def step(self, step: int, actions: Tensor) -> Tensor:
        return call_env(self._watch, "", self._step, actions.flatten(0, 1), self._drawn[step])

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        known = self._constant | {"done": self._rows.done.view(-1, self._count)}
        return {name: known[name] for name in names}

    def finish(self, state: Tensors) -> Steps:
        state["env_state"].copy_(self._rows.state.unflatten(0, (-1, self._count)))
        state["env_age"].copy_(self._rows.age.unflatten(0, (-1, self._count)))
        rewards, terminated, done = (
            torch.stack([each.view(-1, self._count) for each in column], dim=1)
            for column in zip(*self._outcomes, strict=True)
        )
        info = {
            n: torch.stack([each] * len(self._outcomes), 1) for n, each in self._constant.items()
        }
        return Steps.following(state, rewards, rewards, terminated, done & ~terminated, info)

    def _step(self, actions: Tensor, noise: Tensor) -> Tensor:
        if isinstance(space := self._env.action_space, gym.spaces.Discrete) and space.start:
            actions = actions + int(space.start)
        self._rows, reward, terminated = step_rows(self._env, self._rows, actions, noise)
        self._outcomes.append((reward, terminated, self._rows.done))
        if not isinstance(self._draws, CountedDraws):
            return self._observe(self._rows)
        # Laid out as in the stack's state, so that the bits do not show where a piece began.
        self._rows = self._rows._replace(state=self._rows.state.contiguous())
        return self._observe(self._rows).contiguous()

    def _observe(self, rows: Rows) -> Tensor:
        observations = self._env.observe(rows.state).to(self._dtype)
        return observations.reshape(len(observations) // self._count, self._count, -1)


class TorchEnvSource(EnvSource):
    """The source of a `TorchEnv`."""

    on_device = True

    @staticmethod
    def suits(run: Run) -> bool:
        return type(kind_of(run.env)).torch_env is not EnvKind.torch_env

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        super().__init__(run, runs, watch)
        env = call_env(watch, "", kind_of(run.env).torch_env, mask=mask_of(run.env))
        assert env is not None
        self._env = env
        granted_device(env.needs_gpu)
        self.action_space, self.metrics = env.action_space, ()
        self.facts = facts_of(env.observation_space, env.action_space)

    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> DeviceEnvs:
        return DeviceEnvs(self._env, self.facts, self.run.params, count, info, draws, self.watch)
