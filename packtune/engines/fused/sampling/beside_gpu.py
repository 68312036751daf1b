"""The samplers for a stack that learns on a GPU while its envs step on the host."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.algorithms.base import FusedAlgorithm, Rollout
from packtune.engines.fused.device.transfers import Download, to_device, to_host
from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.saved_envs import halves_of, joined_halves
from packtune.engines.fused.members import Member
from packtune.engines.fused.sampling.base import Sampler
from packtune.engines.fused.sampling.in_kernel import KernelSampler
from packtune.engines.fused.sampling.in_torch import StepSampler
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.engines.seeding import Stream
from packtune.envs.failures import EnvFailure


class CpuSampler(Sampler):
    """Acts on the CPU, for a net so small that a round trip to the GPU would take longer.

    The weights come to the host once a rollout, and the whole rollout goes back at once.
    """

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        is_beside_gpu = algorithm.setup.on_gpu_path and not source.on_device
        return is_beside_gpu and algorithm.params.acts_faster_on_cpu(source.facts)

    def __init__(self, algorithm: FusedAlgorithm[Any], source: EnvSource) -> None:
        super().__init__(algorithm, source)
        mode = "auto" if algorithm.params.compile == "auto" else "eager"
        params = algorithm.params.replace(precision="fp32", cuda_graphs=False, compile=mode)
        setup = replace(algorithm.setup, device=torch.device("cpu"), on_gpu_path=False)
        actor = type(algorithm)([params], setup)
        kind = KernelSampler if KernelSampler.suits(actor, source) else StepSampler
        self._on_cpu, self.compiler = kind(actor, source), actor.backend.compiler

    def play(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Rollout:
        changing = [name for name in (*self.env_entries, MOMENTS) if name in state]
        names, device = ["weights", *changing], self.algorithm.setup.device
        copies = to_host(*(state[name] for name in names))
        on_host = dict(zip(names, map(torch.from_numpy, copies), strict=True))
        rollout = self._on_cpu.play(members, on_host, noise.cpu())
        self.computed_in, self.env_seconds = self._on_cpu.computed_in, self._on_cpu.env_seconds
        for name in changing:
            state[name].copy_(on_host[name])
        return tree_map(lambda each: to_device(each.numpy(), device), rollout)


class HalvedSampler(Sampler):
    """Steps one half of each run's envs while the GPU acts for the other, as suits Atari.

    Each half is a vector env of its own, which one of the member's `parts` holds.
    """

    @classmethod
    def suits(cls, algorithm: FusedAlgorithm[Any], source: EnvSource) -> bool:
        params = algorithm.params
        is_divisible = params.num_envs_per_env_runner > 1 and not params.normalize_observations
        return algorithm.setup.on_gpu_path and source.facts.threaded and is_divisible

    def __init__(self, algorithm: FusedAlgorithm[Any], source: EnvSource) -> None:
        super().__init__(algorithm, source)
        count = algorithm.params.num_envs_per_env_runner
        self._columns = slice(middle := count // 2), slice(middle, None)
        self._halves = [StepSampler(algorithm, source, size) for size in (middle, count - middle)]

    def _with_new_parts(self, member: Member) -> Iterator[tuple[Sampler, Member]]:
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

    def play(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> Rollout:
        plays, rollouts = [], []
        for index, (half, columns) in enumerate(zip(self._halves, self._columns, strict=True)):
            own = state | {name: state[name][:, columns] for name in self.env_entries}
            parts = [member.parts[index] for member in members]
            plays.append(half.stepping(parts, own, noise[..., columns]))
        chosen = [Download(next(play)) for play in plays]
        for _ in range(noise.shape[1]):
            for index, play in enumerate(plays):
                try:
                    chosen[index] = Download(play.send(torch.from_numpy(chosen[index].wait()[0])))
                except StopIteration as end:
                    rollouts.append(end.value)
        for member in members:
            member.failure = next((part.failure for part in member.parts if part.failure), None)
        self.computed_in = self._halves[0].computed_in
        self.env_seconds = sum(half.envs.seconds for half in self._halves)
        return Rollout.joined(rollouts)
