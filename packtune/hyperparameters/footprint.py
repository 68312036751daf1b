"""The sizes from which an algorithm estimates the memory and the time of one run."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from packtune.hyperparameters.env_facts import NATURE_LAYERS, EnvFacts


class NetSize(NamedTuple):
    """How many numbers a net's weights hold, and how many a backward pass holds for each sample.

    `products` are the multiplications of one sample's forward pass.
    """

    weights: int
    activations: int
    products: int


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
    return NetSize(2 * weights, 6 * sum(widths), 2 * weights)


def cnn_size(
    model: str, image: tuple[int, int, int], widths: Sequence[int], hidden: int
) -> NetSize:
    """Of one encoder. A user's module is counted as an IMPALA CNN."""
    channels, *sides = image
    weights, activations, products = 0, 2 * math.prod(image), 0
    for width, (kernel, stride) in zip(widths, itertools.cycle(NATURE_LAYERS)):
        if model == "nature_cnn":
            sides = [(side - kernel) // stride + 1 for side in sides]
            weights += channels * width * kernel**2
            products += channels * width * kernel**2 * math.prod(sides)
            activations += 3 * width * math.prod(sides)
        else:
            weights += 9 * width * (channels + 4 * width)
            products += 9 * width * (channels + width) * math.prod(sides)
            activations += 4 * width * math.prod(sides)
            sides = [math.ceil(side / 2) for side in sides]
        channels = width
    dense = channels * math.prod(sides) * hidden
    return NetSize(weights + dense, activations, products + dense)
