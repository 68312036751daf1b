"""Chooses how a stack samples. Beside a GPU, envs that step on the host need care."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Rollout
from packtune.engines.fused.device.transfers import Download, to_device, to_host
from packtune.engines.fused.draws import Draws
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.rollout import Sampler, Sampling
from packtune.engines.fused.sampling.saved_envs import halves_of, joined_halves
from packtune.engines.fused.sampling.stack_envs import EnvSource
from packtune.engines.fused.sampling.steps import StackEnvs
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.engines.seeding import Stream
from packtune.envs.failures import EnvFailure

_CPU = torch.device("cpu")


def sampler_for(source: EnvSource, algorithm: FusedAlgorithm[Any], envs: StackEnvs) -> Sampling:
    """The choice never depends on the stack's size, since it decides a run's bits."""
    params, setup = algorithm.params, algorithm.setup
    count = params.num_envs_per_env_runner
    if setup.on_gpu_path and not envs.on_device:
        if params.acts_faster_on_cpu(envs.facts):
            return CpuSampler(algorithm, source.envs(count, Draws(_CPU)))
        if envs.facts.threaded and count > 1 and not params.normalize_observations:
            sizes = count // 2, count - count // 2
            halves = [source.envs(size, setup.draws) for size in sizes]
            return HalvedSampler(algorithm, halves, count // 2)
    return Sampler(params, algorithm, envs)


class CpuSampler(Sampler):
    """Acts on the CPU for a stack that learns on a GPU. Data crosses once each way a batch."""

    def __init__(self, learner: FusedAlgorithm[Any], envs: StackEnvs) -> None:
        mode = "auto" if learner.params.compile == "auto" else "eager"
        params = learner.params.replace(precision="fp32", cuda_graphs=False, compile=mode)
        setup = replace(learner.setup, device=_CPU, on_gpu_path=False)
        super().__init__(params, type(learner)([params], setup), envs)
        self._learner = learner

    def action_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        return self._learner.draw_noise(members, steps).cpu()

    def collect(self, members: Sequence[Member], state: Tensors) -> Rollout:
        changing = [name for name in (*self.env_entries, MOMENTS) if name in state]
        names, device = ["weights", *changing], self._learner.setup.device
        copies = to_host(*(state[name] for name in names))
        on_host = dict(zip(names, map(torch.from_numpy, copies), strict=True))
        rollout = super().collect(members, on_host)
        for name in changing:
            state[name].copy_(on_host[name])
        return tree_map(lambda each: to_device(each.numpy(), device), rollout)


class HalvedSampler:
    """Steps one half of each run's envs while the GPU acts for the other.

    Each half is a vector env of its own, which one of the member's `parts` holds.
    """

    def __init__(
        self, algorithm: FusedAlgorithm[Any], envs: Sequence[StackEnvs], middle: int
    ) -> None:
        self._algorithm, self._columns = algorithm, (slice(middle), slice(middle, None))
        self._halves = [Sampler(algorithm.params, algorithm, each) for each in envs]
        self.compiler, self.changed_bits = algorithm.backend.compiler, self._halves[0].changed_bits

    @property
    def computed_in(self) -> torch.dtype | None:
        return self._halves[0].computed_in

    @property
    def env_seconds(self) -> float | None:
        return sum(half.env_seconds or 0 for half in self._halves)

    def _with_new_parts(self, member: Member) -> "zip[tuple[Sampler, Member]]":
        for part in member.parts:
            part.close()
        member.parts = [
            Member(member.run, member.active, stream, member.steps)
            for stream in (Stream.ENVS, Stream.OTHER_ENVS)
        ]
        return zip(self._halves, member.parts, strict=True)

    def start_envs(self, member: Member) -> Arrays:
        first, second = (half.start_envs(part) for half, part in self._with_new_parts(member))
        return {name: np.concatenate([first[name], second[name]]) for name in first}

    def reopen(self, member: Member, saved: bytes) -> None:
        if (contents := halves_of(saved)) is None:
            raise EnvFailure("they were saved as one vector env, and a GPU steps them as two")
        for (half, part), content in zip(self._with_new_parts(member), contents, strict=True):
            half.reopen(part, content)

    def save(self, member: Member) -> bytes | None:
        saved = [half.save(part) for half, part in zip(self._halves, member.parts, strict=True)]
        return None if None in saved else joined_halves(saved)

    def is_movable(self, member: Member) -> bool:
        return False

    @torch.no_grad()
    def collect(self, members: Sequence[Member], state: Tensors) -> Rollout:
        steps = self._algorithm.params.round_length
        noise, plays = self._algorithm.draw_noise(members, steps), []
        for index, (half, columns) in enumerate(zip(self._halves, self._columns, strict=True)):
            own = state | {name: state[name][:, columns] for name in half.env_entries}
            parts = [member.parts[index] for member in members]
            plays.append(half.playing(parts, own, noise[..., columns]))
        chosen = [Download(next(play)) for play in plays]
        rollouts = []
        for _ in range(steps):
            for index, play in enumerate(plays):
                try:
                    chosen[index] = Download(play.send(torch.from_numpy(chosen[index].wait()[0])))
                except StopIteration as end:
                    rollouts.append(end.value)
        for member in members:
            member.failure = next((part.failure for part in member.parts if part.failure), None)
        return Rollout.joined(rollouts)

    def close(self) -> None:
        for half in self._halves:
            half.close()
