"""The sizes from which an algorithm estimates the memory of one run."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from packtune.algorithms.env_facts import NATURE_LAYERS, EnvFacts


class NetSize(NamedTuple):
    """How many numbers a net's weights hold, and how many a backward pass holds for each sample."""

    weights: int
    activations: int


class HostBuffer(NamedTuple):
    """Samples that a run keeps in host memory on any device, and that its checkpoint holds.

    `name` is what messages call it.
    """

    size: int = 0
    name: str = ""


def mlp_size(hiddens: Sequence[int], env: EnvFacts) -> NetSize:
    """Of a policy net and a value net together."""
    widths = [env.observation_size, *hiddens, 2 * env.action_size]
    weights = sum((before + 1) * after for before, after in itertools.pairwise(widths))
    return NetSize(2 * weights, 6 * sum(widths))


def cnn_size(
    model: str, image: tuple[int, int, int], widths: Sequence[int], hidden: int
) -> NetSize:
    """Of one encoder. A user's module is counted as an IMPALA CNN."""
    channels, *sides = image
    weights, activations = 0, 2 * math.prod(image)
    for width, (kernel, stride) in zip(widths, itertools.cycle(NATURE_LAYERS)):
        if model == "nature_cnn":
            sides = [(side - kernel) // stride + 1 for side in sides]
            weights += channels * width * kernel**2
            activations += 3 * width * math.prod(sides)
        else:
            weights += 9 * width * (channels + 4 * width)
            activations += 4 * width * math.prod(sides)
            sides = [math.ceil(side / 2) for side in sides]
        channels = width
    return NetSize(weights + channels * math.prod(sides) * hidden, activations)
