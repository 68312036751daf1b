"""Action distributions. Policy outputs are [runs, outputs, samples], actions [runs, A, samples]."""

import math
from typing import Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.reductions import IN_TORCH, Reductions
from packtune.envs.spaces.actions import Axes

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
