"""The distribution of any action space: independent choices, and then continuous axes."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal

import gymnasium as gym
import torch
from torch import Tensor

from packtune.engines.fused.nets.distributions import (
    Assessment,
    Categorical,
    DiagonalGaussian,
    Distribution,
)
from packtune.engines.fused.reductions import IN_TORCH, Reductions
from packtune.envs.spaces.actions import axes_of, choices_of


def distribution_for(
    space: gym.Space[object],
    device: torch.device,
    reductions: Reductions = IN_TORCH,
    scaled: bool = True,
) -> Distribution:
    if isinstance(space, gym.spaces.Discrete):
        return Categorical(int(space.n), reductions)
    choices, axes = choices_of(space), axes_of(space, scaled)
    gaussian = DiagonalGaussian(axes, device, reductions)
    return Joint(choices, gaussian, reductions) if choices else gaussian


class Joint:
    """The product of several categoricals and a Gaussian, as for MultiDiscrete or Dict actions.

    Outputs, actions and noise each hold those of the choices, and then those of the axes.
    Neighbouring choices with equally many options are computed together, as if they were more runs.
    """

    noise_kind: Literal["uniform", "normal"] = "uniform"

    def __init__(
        self, choices: Sequence[int], gaussian: DiagonalGaussian, reductions: Reductions
    ) -> None:
        self._options, self._axes, self._sum = sum(choices), gaussian.noise_size, reductions.sum
        self._parts: list[tuple[Distribution, int]] = [
            (Categorical(options, reductions), len(list(alike)))
            for options, alike in itertools.groupby(choices)
        ]
        self._outputs = [part.outputs * count for part, count in self._parts]
        self._actions = [count for _, count in self._parts]
        self._encoded = list(self._outputs)
        if self._axes:
            self._parts.append((gaussian, 1))
            self._outputs.append(2 * self._axes)
            self._actions.append(self._axes)
            self._encoded.append(self._axes)
        self.outputs = self.noise_size = self._options + 2 * self._axes

    def _each(
        self, *given: tuple[Tensor, list[int]]
    ) -> Iterator[tuple[Distribution, list[Tensor]]]:
        """Each part, with its rows of these tensors as [runs x its count, rows, samples]."""
        pieces = [tensor.split(sizes, dim=1) for tensor, sizes in given]
        for (part, count), *own in zip(self._parts, *pieces, strict=True):
            yield part, [each.unflatten(1, (count, -1)).flatten(0, 1).contiguous() for each in own]

    def _joined(self, results: Sequence[Tensor]) -> Tensor:
        runs = len(results[0]) // self._parts[0][1]
        return torch.cat([each.reshape(runs, -1, each.shape[-1]).float() for each in results], 1)

    def _total(self, results: Sequence[Tensor]) -> Tensor:
        return self._sum(self._joined(results), 1)

    def shape_noise(self, noise: Tensor) -> Tensor:
        """Each axis takes two uniform numbers, for the transform of Box and Muller."""
        uniform, first, second = noise.split([self._options, self._axes, self._axes], dim=-2)
        normal = ((1 - first).log() * -2).sqrt() * (second * math.tau).cos()
        return torch.cat([self._parts[0][0].shape_noise(uniform), normal], dim=-2)

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        noise = noise.expand(len(outputs), sum(self._encoded), outputs.shape[2])
        each = self._each((outputs, self._outputs), (noise, self._encoded))
        return self._joined([part.sample(*own) for part, own in each])

    def for_env(self, actions: Tensor) -> Tensor:
        if not self._axes:
            return actions.mT
        choices, axes = actions.split([actions.shape[1] - self._axes, self._axes], dim=1)
        return torch.cat([choices.mT, self._parts[-1][0].for_env(axes)], dim=2)

    def encode(self, actions: Tensor) -> Tensor:
        each = self._each((actions, self._actions))
        return self._joined([part.encode(*own) for part, own in each])

    def canonical(self, outputs: Tensor) -> Tensor:
        each = self._each((outputs, self._outputs))
        return self._joined([part.canonical(*own) for part, own in each])

    def allowed(self, mask: Tensor) -> Tensor:
        free = mask.new_ones(len(mask), 2 * self._axes, mask.shape[2])
        each = self._each((torch.cat([mask, free], dim=1), self._outputs))
        return self._joined([part.allowed(*own) for part, own in each]) > 0

    def log_prob(self, canonical: Tensor, actions: Tensor) -> Tensor:
        each = self._each((canonical, self._outputs), (actions, self._encoded))
        return self._total([part.log_prob(*own) for part, own in each])

    def kl(self, canonical: Tensor, old: Tensor) -> Tensor:
        each = self._each((canonical, self._outputs), (old, self._outputs))
        return self._total([part.kl(*own) for part, own in each])

    def assess(self, canonical: Tensor, old: Tensor, actions: Tensor) -> Assessment:
        each = self._each(
            (canonical, self._outputs), (old, self._outputs), (actions, self._encoded)
        )
        return Assessment(
            *map(self._total, zip(*(part.assess(*own) for part, own in each), strict=True))
        )
