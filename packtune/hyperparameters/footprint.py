"""Counts the weights, activations and multiplications of nets, for memory and time estimates."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from packtune.hyperparameters.env_facts import NATURE_LAYERS, SMALL_KERNEL, EnvFacts


class NetSize(NamedTuple):
    """The size of a net: its weights, and the activations that backpropagation keeps per sample.

    `products` are the multiplications of one sample's forward pass.
    """

    weights: int
    activations: int
    products: int


class HostBuffer(NamedTuple):
    """The bytes of a run's sample buffer, such as PPG's, and the name that messages give it."""

    size: int = 0
    name: str = ""


def mlp_size(hiddens: Sequence[int], env: EnvFacts) -> NetSize:
    """The size of a policy MLP and a value MLP together."""
    widths = [env.observation_size, *hiddens, 2 * env.action_size]
    weights = sum((before + 1) * after for before, after in itertools.pairwise(widths))
    return NetSize(2 * weights, 6 * sum(widths), 2 * weights)


def cnn_size(
    model: str, image: tuple[int, int, int], widths: Sequence[int], hidden: int
) -> NetSize:
    """The size of one CNN encoder. A user's module is counted as an IMPALA CNN."""
    channels, *sides = image
    weights, activations, products = 0, 2 * math.prod(image), 0
    windows = [(SMALL_KERNEL, 1)] if model == "small_cnn" else NATURE_LAYERS
    for width, (kernel, stride) in zip(widths, itertools.cycle(windows)):
        if model in ("nature_cnn", "small_cnn"):
            sides = [max((side - kernel) // stride + 1, 1) for side in sides]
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
