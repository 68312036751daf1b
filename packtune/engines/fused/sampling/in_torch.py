"""The samplers that call the algorithm's `act` for each step. They take any algorithm and net."""

import functools
from collections.abc import Callable, Generator, Sequence
from typing import Any

import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import ActingNet, Decision, FusedAlgorithm, Rollout
from packtune.engines.fused.device.capture import MOST_KERNELS, PIECE_STEPS
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.host_envs import HostEnvs
from packtune.engines.fused.envs.steps import PolicyInput
from packtune.engines.fused.envs.torch_envs import TorchEnvSource
from packtune.engines.fused.members import Member
from packtune.engines.fused.normalisers import add_to_moments, normalised_observations
from packtune.engines.fused.sampling.base import Sampler
from packtune.engines.fused.state import MOMENTS, Tensors
from packtune.engines.precision import DTYPES

Act = Callable[[PolicyInput, Tensor], tuple[Tensor, Decision]]
"""One step of the policy: (its input, its noise) -> (the observation that it saw, its decision)."""
Stepping = Generator[Tensor, Tensor, Rollout]
"""A rollout under way. It yields each step's actions, and takes them once they are sent back."""


class _TorchSampler(Sampler):
    def __init__(self, algorithm: FusedAlgorithm[Any], source: EnvSource, count: int = 0) -> None:
        super().__init__(algorithm, source, count)
        self._compiled_act = algorithm.backend.compiled_for_acting(self._act)

    def _policy(self, state: Tensors) -> Act:
        weights = state["weights"].to(DTYPES[self._params.inference_precision])
        net = self.algorithm.acting_net(weights)
        return functools.partial(self._compiled_act, net, state.get(MOMENTS), self.memory(state))

    def _act(
        self,
        net: ActingNet,
        moments: Tensor | None,
        memory: Tensors,
        seen: PolicyInput,
        noise: Tensor,
    ) -> tuple[Tensor, Decision]:
        if moments is not None:
            add_to_moments(moments, seen.observation.mT, None, self.algorithm.backend.reductions)
            seen = PolicyInput(normalised_observations(moments, seen.observation), seen.signals)
        return seen.observation, self.algorithm.act(net, seen, memory, noise)

    def _steps(
        self, members: Sequence[Member], state: Tensors, act: Act, noise: Tensor, env_noise: Tensor
    ) -> Stepping:
        runs, *shape = state["observation"].shape
        observations = state["observation"].new_empty(runs, noise.shape[1] + 1, *shape)
        seen, decisions = self.begin(members, state, env_noise), []
        for step, (slot, drawn) in enumerate(
            zip(observations.unbind(1), noise.unbind(1), strict=False)
        ):
            observation, decision = act(seen, drawn)
            slot.copy_(observation)
            decisions.append(decision)
            seen = self.step(step, (yield decision.env_actions))
        self.computed_in = decisions[-1].outputs.dtype
        outputs = torch.stack([each.outputs for each in decisions], dim=2).float()
        actions = torch.stack([each.actions for each in decisions], dim=2)
        return self._finish(state, seen.observation, observations, outputs, actions)


class StepSampler(_TorchSampler):
    """Samples from envs on the host. On a GPU, each step of the policy is a CUDA graph."""

    envs: HostEnvs

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return not source.on_device

    def play(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Rollout:
        rollout = _to_the_end(self.stepping(members, state, noise))
        self.env_seconds = self.envs.seconds
        return rollout

    def stepping(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Stepping:
        """As `play`, but pausing before each step of the envs."""
        if (graphs := self.algorithm.graphs).enabled:
            # The weights are bound inside the graph, so that a replay reads the latest.
            act = graphs.of(lambda *given: self._policy(state)(*given), state, "acting", self)
        else:
            act = self._policy(state)
        return self._steps(members, state, act, noise, self.envs.noise(members, noise.shape[1]))


class DeviceSampler(_TorchSampler):
    """Samples from a `TorchEnv`. On a GPU, one CUDA graph takes a piece of the rollout at a time.

    The pieces are of one length, which has no effect on the bits.
    """

    keeps_envs_in_state = True
    _longest_piece = PIECE_STEPS

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        return isinstance(source, TorchEnvSource)

    def play(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Rollout:
        def rollout(*noises: Tensor) -> Rollout:
            return _to_the_end(self._steps(members, state, self._policy(state), *noises))

        graphs, steps = self.algorithm.graphs, noise.shape[1]
        env_noise = self.envs.noise(members, steps)
        if not graphs.enabled:
            return rollout(noise, env_noise)
        parts, first, length = [], 0, _largest_divisor(steps, self._longest_piece)
        while first < steps:
            graph, last = graphs.of(rollout, state, "sampling", length), first + length
            parts.append(graph(noise[:, first:last], env_noise[first:last]))
            first, kernels = last, graphs.captured["sampling", length].kernels
            if kernels > MOST_KERNELS and length > 1:
                del graphs.captured["sampling", length]  # It has not been recorded yet.
                length = _largest_divisor(length, length * MOST_KERNELS // kernels)
                self._longest_piece = length
        return Rollout.chained(parts)


def _largest_divisor(number: int, limit: int) -> int:
    return next(each for each in range(max(limit, 1), 0, -1) if not number % each)


def _to_the_end(stepping: Stepping) -> Rollout:
    try:
        actions = next(stepping)
        while True:
            actions = stepping.send(actions)
    except StopIteration as end:
        return end.value
