"""Describes a net as the list of layers that the kernel computes, on the net's own flat weights.

Every value that a sample gives rise to has a number. 0 is a constant 0, for padding. From 1 come
the observation's features, and then each layer's units.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packtune.engines.fused.backends.c.structs import constant, struct, struct_array
from packtune.engines.fused.nets.mlp import NORM_EPSILON, StackedMlp

# In the order of the kernel's enum.
ACTIVATIONS = ("linear", "tanh", "relu", "silu", "elu", "gelu", "leaky_relu")
# The most by which a copy of a matrix is longer or wider than the matrix.
_PADDING = 32
_DERIVATIVE_IS_KEPT = ("silu", "gelu")


@dataclass(eq=False)
class Layer:
    """As `Layer` in net.h, with the numbers of units in the place of Rows."""

    first: int
    outs: int
    taps: np.ndarray  # [pixels, depth]
    weight_at: int = -1
    stride: int = 0
    bias_at: int = -1
    epsilon: float = 0.0
    gain_at: int = -1
    shift_at: int = -1
    activation: str = "linear"
    leak: float = 0.0

    @property
    def units(self) -> np.ndarray:
        return self.first + np.arange(self.outs * len(self.taps))

    def reads(self, other: "Layer") -> bool:
        return bool(((self.taps >= other.first) & (self.taps <= other.units[-1])).any())


@dataclass
class Layers:
    """A whole net. Each of its `towers` is given by its heads, as in `Net` of net.h.

    `layers` has each after all that it reads. `scales` are factors on the features.
    """

    features: int
    layers: list[Layer]
    towers: list[list[Layer]]
    outputs: int
    free_outputs: int = 0
    free_at: int = 0
    scales: np.ndarray | None = None

    def leading_to(self, heads: list[Layer]) -> list[Layer]:
        needed: list[Layer] = []
        for layer in reversed(self.layers):
            if layer in heads or any(later.reads(layer) for later in needed):
                needed.insert(0, layer)
        return needed

    def struct(self, size: int, **actions: Any) -> Any:
        """The kernel's `Net`, for weights of this `size` and with these facts about its actions."""
        towers, rows = zip(*map(self._tower, self.towers), strict=True)
        depths = [max(each.taps.shape[1], constant("BLOCK")) + _PADDING for each in self.layers]
        return struct(
            "Net",
            size=size,
            features=self.features,
            rows=max(rows),
            spare=max(
                (x.outs + _PADDING) * depth for x, depth in zip(self.layers, depths, strict=True)
            ),
            towers=len(towers),
            tower=towers,
            outputs=self.outputs,
            free_outputs=self.free_outputs,
            free_at=self.free_at,
            scales=self.scales,
            **actions,
        )

    def _tower(self, heads: list[Layer]) -> tuple[Any, int]:
        """A `Tower`, and how many Rows it takes. The towers take turns in the same ones."""
        layers, end = self.leading_to(heads), 1 + self.features + self.outputs + 1
        rows = np.arange(max(each.units[-1] for each in layers) + 1, dtype=np.int32)
        own = np.concatenate([each.units for each in heads])
        rows[own] = 1 + self.features + np.arange(len(own))
        described = []
        for layer in layers:
            count, (pixels, depth) = len(layer.units), layer.taps.shape
            if layer not in heads:
                rows[layer.units], end = end + np.arange(count), end + count
            keeps = layer.epsilon or layer.activation in _DERIVATIVE_IS_KEPT
            kept, end = (end, end + count + 1) if keeps else (0, end)
            is_overwritten = any(_overwrites(later, layer, layers) for later in layers)
            fields = vars(layer) | self._zeros_read_by(layer)
            fields |= {
                "pixels": pixels,
                "depth": depth,
                "first": int(rows[layer.first]),
                "kept": kept,
                "activation": ACTIVATIONS.index(layer.activation),
                "is_cleared": layer not in heads and not is_overwritten,
                "overwrites": any(_overwrites(layer, earlier, layers) for earlier in layers),
                "taps": rows[layer.taps].ravel(),
                "unit_rows": np.arange(layer.outs, dtype=np.int32) * pixels,
            }
            described.append(struct("Layer", **fields))
        return struct("Tower", count=len(layers), layers=struct_array(described)), end

    def _zeros_read_by(self, layer: Layer) -> dict[str, bool]:
        """Only around a convolution are units often 0 for a whole vector of samples."""
        sources = [each for each in self.layers if layer.reads(each)]
        on_images = any(len(each.taps) > 1 for each in (layer, *sources))
        reads_features = bool(layer.taps.min() <= self.features)
        reads_relu = not reads_features and all(each.activation == "relu" for each in sources)
        return {
            "reads_zeros": on_images and (reads_features or reads_relu),
            "reads_relu": on_images and reads_relu,
        }


def _overwrites(layer: Layer, source: Layer, layers: list[Layer]) -> bool:
    """Whether `layer` is the last to read `source`, and reads each of its units once."""
    is_dense = layer.weight_at >= 0 and len(layer.taps) == 1
    if not (is_dense and np.array_equal(np.sort(layer.taps[0]), source.units)):
        return False
    return not any(later.reads(source) for later in layers[layers.index(layer) + 1 :])


def layers_of_mlp(net: StackedMlp, activation: str) -> Layers:
    """Its padding units are left out. They are 0, and get no gradient."""
    weights, layers, towers = torch.empty(1, net.size), list[Layer](), []
    features = net.unpadded(weights)[0][0].shape[2]
    for tower in range(net.towers):
        dense, norms = net.of_tower(weights, tower), net.norms(weights, tower)
        seen = 1 + np.arange(dense[0][0].shape[1])
        for index, (weight, bias) in enumerate(dense):
            is_head = index == len(dense) - 1
            layer = Layer(
                first=layers[-1].units[-1] + 1 if layers else 1 + features,
                outs=(1 if tower else net.outputs + net.shared) if is_head else len(weight),
                taps=seen[None],
                weight_at=int(weight.storage_offset()),
                stride=weight.stride(0),
                bias_at=int(bias.storage_offset()),
                activation="linear" if is_head else activation,
            )
            if norms and not is_head:
                layer.epsilon = NORM_EPSILON
                layer.gain_at, layer.shift_at = (int(x.storage_offset()) for x in norms[index])
            layers.append(layer)
            seen = layer.units
        towers.append([layers[-1]])
    free_at = int(net.split(weights, 0)[1].storage_offset())
    return Layers(features, layers, towers, net.outputs, net.free_outputs, free_at)
