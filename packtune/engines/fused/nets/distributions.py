"""Action distributions. Policy outputs are [runs, outputs, samples], actions [runs, A, samples]."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple, Protocol

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.reductions import IN_TORCH, Reductions
from packtune.envs.spaces.actions import Axes, axes_of, choices_of

LOG_STD_LIMIT = 20.0
HALF_LOG_TAU = 0.5 * math.log(math.tau)
ILLEGAL = -3e4
"""The logit of a masked action. Its probability is exactly 0, and float16 can hold it."""


def legal(mask: Tensor, dim: int) -> Tensor:
    """The legal options under an action mask. If it allows none, as on a final step, all are."""
    return mask | ~mask.any(dim=dim, keepdim=True)


class Assessment(NamedTuple):
    """The terms of a policy's loss, as [runs, samples] each. `kl` is KL(old || new)."""

    log_prob: Tensor
    entropy: Tensor
    kl: Tensor


class Distribution(Protocol):
    """Turns a policy's outputs into actions and probabilities, for all runs of a stack.

    Its noise is drawn beforehand, from each run's own random stream.
    """

    outputs: int
    noise_size: int
    noise_kind: Literal["uniform", "normal"]

    def shape_noise(self, noise: Tensor) -> Tensor:
        """Turn random numbers of `noise_kind` into the noise that `sample` takes."""

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor: ...

    def for_env(self, actions: Tensor) -> Tensor:
        """Convert sampled actions to an env's form: [runs, samples] or [runs, samples, A]."""

    def encode(self, actions: Tensor) -> Tensor:
        """Convert sampled actions to the floats that `log_prob` takes."""

    def canonical(self, outputs: Tensor) -> Tensor:
        """Convert the policy's outputs to the form that `log_prob`, `kl` and `assess` take."""

    def allowed(self, mask: Tensor) -> Tensor:
        """Which of the policy's outputs an action mask [runs, options, samples] allows.

        A choice with no legal option, as at an episode's end, keeps them all.
        """

    def log_prob(self, canonical: Tensor, actions: Tensor) -> Tensor: ...

    def kl(self, canonical: Tensor, old: Tensor) -> Tensor: ...

    def assess(self, canonical: Tensor, old: Tensor, actions: Tensor) -> Assessment: ...


class Categorical:
    """The distribution of a Discrete space. Outputs are logits, and encoded actions one-hot."""

    noise_kind: Literal["uniform", "normal"] = "uniform"

    def __init__(self, choices: int, reductions: Reductions = IN_TORCH) -> None:
        self.outputs = self.noise_size = choices
        self._sum = reductions.sum

    def shape_noise(self, noise: Tensor) -> Tensor:
        """Gumbel noise: the largest of logits + noise is a sample of softmax(logits)."""
        return -(-noise.log()).log()

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (outputs + noise).max(dim=1, keepdim=True).indices

    def for_env(self, actions: Tensor) -> Tensor:
        return actions[:, 0]

    def encode(self, actions: Tensor) -> Tensor:
        return (actions == torch.arange(self.outputs, device=actions.device)[:, None]).float()

    def canonical(self, outputs: Tensor) -> Tensor:
        """Turn logits into log probabilities."""
        shifted = outputs - outputs.detach().amax(dim=1, keepdim=True)
        return shifted - self._sum(shifted.exp(), 1, keepdim=True).log()

    def allowed(self, mask: Tensor) -> Tensor:
        return legal(mask, 1)

    def log_prob(self, canonical: Tensor, actions: Tensor) -> Tensor:
        return self._sum(canonical * actions, 1)

    def kl(self, canonical: Tensor, old: Tensor) -> Tensor:
        return (old.exp() * (old - canonical)).sum(dim=1)

    def assess(self, canonical: Tensor, old: Tensor, actions: Tensor) -> Assessment:
        entropy = -(canonical.exp() * canonical).sum(dim=1)
        return Assessment(self.log_prob(canonical, actions), entropy, self.kl(canonical, old))


class DiagonalGaussian:
    """The distribution of continuous axes. Outputs are the means, then the log deviations."""

    noise_kind: Literal["uniform", "normal"] = "normal"

    def __init__(self, axes: Axes, device: torch.device, reductions: Reductions = IN_TORCH) -> None:
        self._sum = reductions.sum
        self.noise_size, self.outputs = len(axes.low), 2 * len(axes.low)
        self._low, self._high, self._centre, self._radius = torch.tensor(
            np.array(axes), dtype=torch.float32, device=device
        )

    def shape_noise(self, noise: Tensor) -> Tensor:
        return noise

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        mean, log_std = self.canonical(outputs).chunk(2, dim=1)
        return mean + log_std.exp() * noise

    def for_env(self, actions: Tensor) -> Tensor:
        """Scale and clip actions to the Box.

        A diverging run may sample NaN. Its loss will show that, so its env is spared it.
        """
        scaled = actions.mT.nan_to_num() * self._radius + self._centre
        return scaled.clamp(self._low, self._high)

    def encode(self, actions: Tensor) -> Tensor:
        return actions

    def canonical(self, outputs: Tensor) -> Tensor:
        mean, log_std = outputs.chunk(2, dim=1)
        return torch.cat([mean, log_std.clamp(-LOG_STD_LIMIT, LOG_STD_LIMIT)], dim=1)

    def allowed(self, mask: Tensor) -> Tensor:
        return torch.ones_like(mask)

    def log_prob(self, canonical: Tensor, actions: Tensor) -> Tensor:
        mean, log_std = canonical.chunk(2, dim=1)
        distance = (actions - mean) * (-log_std).exp()
        return self._sum(-0.5 * distance * distance - log_std - HALF_LOG_TAU, 1)

    def kl(self, canonical: Tensor, old: Tensor) -> Tensor:
        (mean, log_std), (old_mean, old_log_std) = canonical.chunk(2, dim=1), old.chunk(2, dim=1)
        shift, narrowing = (old_mean - mean) * (-log_std).exp(), old_log_std - log_std
        return (0.5 * ((2 * narrowing).exp() + shift * shift - 1) - narrowing).sum(dim=1)

    def assess(self, canonical: Tensor, old: Tensor, actions: Tensor) -> Assessment:
        entropy = (canonical.chunk(2, dim=1)[1] + (0.5 + HALF_LOG_TAU)).sum(dim=1)
        return Assessment(self.log_prob(canonical, actions), entropy, self.kl(canonical, old))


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
