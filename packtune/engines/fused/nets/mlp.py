"""RLlib's default policy and value MLPs, for a stack of runs in one flat weight matrix.

A run's result must not depend on the other runs of its stack, down to the last bit. CPU kernels
round differently in the tail of a tensor, in a misaligned matrix and in a batch of one, so no run
is ever any of these: samples, widths and weights are padded, and a lone matrix is doubled.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtune.engines.fused.nets.base import HeadLayout, Heads

# Floats in a cache line, and in the longest stride of a vectorised loop.
LINE, VECTOR = 16, 64
# On a CPU the update takes as many runs at a time as keep one layer's activations within this.
_CACHE_BYTES = 2**20
# On a CPU that has instructions for half precision, torch hands a batch with more multiplications
# than this to oneDNN, which rounds in its own way.
_MOST_WITHOUT_ONEDNN = 16**3
NORM_EPSILON = 1e-5
Layers = list[tuple[Tensor, Tensor]]


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


def orthonormal(generator: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """A uniformly random matrix with orthonormal rows or columns, whichever are fewer."""
    q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal())
    return q if rows >= columns else q.T


def affine(left: Tensor, bias: Tensor, right: Tensor) -> Tensor:
    """left @ right + bias, for a batch of matrices. No result's bits depend on the batch's size."""
    return _by_one_kernel(torch.baddbmm, bias, left, right)


def product(left: Tensor, right: Tensor) -> Tensor:
    return _by_one_kernel(torch.bmm, left, right)


def _by_one_kernel(multiply: Callable[..., Tensor], *operands: Tensor) -> Tensor:
    """Multiply so that a CPU uses the same kernel for any batch size: that for two matrices."""
    left, right = operands[-2:]
    if not left.is_cpu:
        return multiply(*operands)
    if len(left) == 1:
        return multiply(*(each.expand(2, -1, -1) for each in operands))[:1]
    if left.dtype != torch.float32:
        most = _MOST_WITHOUT_ONEDNN // max(left[0].numel() * right.shape[2], 1)
        if 2 <= most < len(left):
            parts = zip(*(each.split(most) for each in operands), strict=True)
            return torch.cat([_by_one_kernel(multiply, *part) for part in parts])
    return multiply(*operands)


class _SigmoidTanh(torch.autograd.Function):
    """tanh(x) = 2 sigmoid(2x) - 1, which a CPU computes four times faster."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor) -> Tensor:
        outputs = inputs.mul(2).sigmoid_().mul_(2).sub_(1)
        ctx.save_for_backward(outputs)
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return torch.ops.aten.tanh_backward(gradient, *ctx.saved_tensors)


def _tanh(inputs: Tensor) -> Tensor:
    if inputs.is_cuda or inputs.dtype != torch.float32:
        return inputs.tanh()
    if torch.compiler.is_compiling():
        return 2 * (2 * inputs).sigmoid() - 1
    if inputs.requires_grad:
        return _SigmoidTanh.apply(inputs)
    return inputs.mul_(2).sigmoid_().mul_(2).sub_(1)


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": _tanh,
    "relu": torch.relu,
    "silu": functional.silu,
}


def normalised(hidden: Tensor, units: int) -> Tensor:
    """Give the first `units` of the last axis a mean of 0 and a variance of 1. The rest are 0."""
    if not (padding := hidden.shape[-1] - units):
        return functional.layer_norm(hidden, (units,), eps=NORM_EPSILON)
    return functional.pad(normalised(hidden[..., :units], units), (0, padding))


def without_last(inputs: Tensor, features: int) -> Tensor:
    """Set the last `features` of each row to 0, so that the weights that read them stay 0."""
    return functional.pad(inputs[..., :-features], (0, features)) if features else inputs


def _head(layers: Layers, features: Tensor, samples: int) -> Tensor:
    heads = affine(*layers[-1], features)
    return heads[:, :, :samples] if heads.shape[2] > samples else heads


class StackedMlp:
    """The `Net` of `model: mlp`. It computes a layer of all runs in one batched product.

    Weights are [runs, size]. Observations are [runs, samples, features].

    Outputs are [runs, outputs, samples]: with samples last, a two-action softmax still fills the
    CPU's vectors. Separate policy and value nets are two towers of equal shape, so that one batched
    product serves both; the value is the first output of its tower, and the others idle. Shared
    nets are one tower, with the value as its last output. An auxiliary value follows the policy's
    outputs. With `layer_norm`, each hidden layer is normalised before its activation.
    """

    def __init__(
        self,
        features: int,
        hiddens: Sequence[int],
        activation: str,
        layout: HeadLayout,
        layer_norm: bool = False,
    ) -> None:
        self.hiddens, self.layer_norm = tuple(hiddens), layer_norm
        self.outputs, self.free_outputs, self.shared, self._has_auxiliary, *_ = layout
        self.value_features = layout.value_features
        heads = layout.outputs + (1 if layout.auxiliary_value else 0) + (1 if layout.shared else 0)
        self.towers = 1 if layout.shared else 2
        self._activate = ACTIVATIONS[activation]
        padded = [round_up(width, LINE) for width in hiddens]
        self._shapes, self._used_shapes = (
            [(out, into) for into, out in itertools.pairwise([features, *widths, heads])]
            for widths in (padded, hiddens)
        )
        used = [size for out, into in self._shapes for size in (out * into, out)]
        used.append(layout.free_outputs)
        used += [width for width in padded for _ in ("gain", "shift") if layer_norm]
        # Each piece is followed by its padding.
        self._pieces = [part for size in used for part in (size, -size % VECTOR)]
        self._tower_size = sum(self._pieces)
        self.size = self.towers * self._tower_size
        self._widest = max(padded)

    def _blank(self) -> Tensor:
        """One run's weights, all 0 but the gains of its norms."""
        weights = torch.zeros(1, self.size)
        for (gain, _), units in zip(self.norms(weights), self.hiddens, strict=False):
            gain[:, :units] = 1
        return weights

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        """Draw weights uniformly within 1 / sqrt(inputs), as torch's and so RLlib's layers do."""
        weights = self._blank()
        layers = self.unpadded(weights)
        if self.value_features:
            layers = self.of_tower(weights, 0) + self.of_tower(weights, 1)
        for weight, bias in layers:
            bound = 1 / math.sqrt(weight.shape[-1])
            for part in (weight, bias):
                part.copy_(torch.from_numpy(generator.uniform(-bound, bound, part.shape)))
        return weights[0].numpy()

    def orthogonal(self, generator: np.random.Generator) -> np.ndarray:
        """Draw orthogonal initial weights, with the gains of Stable-Baselines3 and CleanRL."""
        weights = self._blank()
        towers = ([w for w, _ in self.of_tower(weights, each)] for each in range(self.towers))
        *hidden, head = zip(*towers, strict=True)
        value = head[0][-1:] if self.shared else head[1][:1]
        parts = [(tower, math.sqrt(2)) for layer in hidden for tower in layer]
        for part, gain in [*parts, (head[0][: self.outputs], 0.01), (value, 1)]:
            part.copy_(torch.from_numpy(gain * orthonormal(generator, *part.shape)))
        return weights[0].numpy()

    def split(self, weights: Tensor, tower: int | None = None) -> tuple[Layers, Tensor]:
        """Cut the flat weights into views of the layers and of the free outputs.

        A layer is a weight [nets, out, in] and a bias [nets, out, 1]. The nets are every run's
        towers, or only the given `tower` of each.
        """
        layers, free, _ = self._views(weights, tower)
        return layers, free

    def norms(self, weights: Tensor, tower: int | None = None) -> Layers:
        """Views of each hidden layer's gain and shift, [nets, out, 1]; none without a norm."""
        return self._views(weights, tower)[2]

    def _views(self, weights: Tensor, tower: int | None) -> tuple[Layers, Tensor, Layers]:
        nets = weights.view(-1, self._tower_size)
        nets = nets if tower is None else nets[tower :: self.towers]
        pieces = nets.split(self._pieces, dim=1)[::2]
        layers = [
            (pieces[2 * index].unflatten(1, shape), pieces[2 * index + 1].unsqueeze(2))
            for index, shape in enumerate(self._shapes)
        ]
        free, *norms = (each.unsqueeze(2) for each in pieces[2 * len(layers) :])
        return layers, free, list(zip(norms[::2], norms[1::2], strict=True))

    def unpadded(self, weights: Tensor) -> Layers:
        """The layers without their padding units, whose weights are 0 and get no gradient."""
        pairs = zip(self.split(weights)[0], self._used_shapes, strict=True)
        return [(weight[:, :out, :into], bias[:, :out]) for (weight, bias), (out, into) in pairs]

    def of_tower(self, weights: Tensor, tower: int) -> Layers:
        """One run's `unpadded` layers in one tower, [out, in] and [out, 1], as far as it reads."""
        (first, bias), *rest = ((w[tower], b[tower]) for w, b in self.unpadded(weights))
        return [(first[:, : first.shape[1] - (0 if tower else self.value_features)], bias), *rest]

    def forward(self, weights: Tensor, observations: Tensor) -> Heads:
        layers, free, norms = self._views(weights, None)
        inputs = observations.to(weights.dtype)
        samples = inputs.shape[1]
        if self.shared:
            features = self._features(layers, norms, inputs)
            heads = _head(layers, features, samples)
            if self._has_auxiliary:
                value = _head(layers, features.detach(), samples)[:, -1]
            else:
                value = heads[:, -1]
        else:
            both = inputs.unsqueeze(1).expand(-1, 2, -1, -1).flatten(0, 1)
            if self.value_features:
                both = torch.stack([without_last(inputs, self.value_features), inputs], dim=1)
                both = both.flatten(0, 1)
            heads, value_heads = self._run(layers, norms, both).unflatten(0, (-1, 2)).unbind(1)
            value, free = value_heads[:, 0], free[::2]
        auxiliary = heads[:, self.outputs] if self._has_auxiliary else None
        return Heads(self._policy_outputs(heads, free), value, auxiliary)

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        layers, free, norms = self._views(weights, 0)
        return lambda seen: self._policy_outputs(
            self._run(layers, norms, seen.to(weights.dtype)), free
        )

    def log_std_biases(self, weights: Tensor, axes: int) -> Tensor:
        layers, free = self.split(weights, 0)
        return (free if self.free_outputs else layers[-1][1][:, : self.outputs])[0, -axes:]

    def named_policy(self, weights: Tensor) -> dict[str, Tensor]:
        """One run's policy as a plain MLP: '0.weight', '0.bias', '1.weight' and so on.

        Free outputs become biases of the last layer, with weights of 0. The norm of the first layer
        is '0.gain' and '0.shift'.
        """
        *hidden, (head, bias) = [(weight, bias[:, 0]) for weight, bias in self.of_tower(weights, 0)]
        free = self.split(weights)[1][0, :, 0]
        head = torch.cat([head[: self.outputs], head.new_zeros(len(free), head.shape[1])])
        layers = enumerate([*hidden, (head, torch.cat([bias[: self.outputs], free]))])
        return {
            f"{index}.{name}": tensor
            for index, pair in layers
            for name, tensor in zip(("weight", "bias"), pair, strict=True)
        } | self._named_norms(weights)

    def _named_norms(self, weights: Tensor) -> dict[str, Tensor]:
        return {
            f"{index}.{name}": tensor[0, : self.hiddens[index], 0]
            for index, pair in enumerate(self.norms(weights))
            for name, tensor in zip(("gain", "shift"), pair, strict=True)
        }

    def set_named_policy(self, weights: Tensor, named: dict[str, Tensor]) -> None:
        layers = self.of_tower(weights, 0)
        for index, (weight, bias) in enumerate(layers):
            rows = slice(self.outputs if index == len(layers) - 1 else None)
            weight[rows] = named[f"{index}.weight"][rows]
            bias[rows, 0] = named[f"{index}.bias"][rows]
        self.split(weights)[1][0, :, 0] = named[f"{len(layers) - 1}.bias"][self.outputs :]
        for name, view in self._named_norms(weights).items():
            view.copy_(named[name])

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        layers, _, norms = self._views(weights, self.towers - 1)
        heads = self._run(layers, norms, observations.to(weights.dtype))
        return heads[:, -1 if self.shared else 0]

    def value_weights(self) -> Tensor:
        weights = torch.zeros(1, self.size)
        if self.shared:
            for part in self.split(weights)[0][-1]:
                part[:, -1] = 1
        else:
            weights[:, self._tower_size :] = 1
        return weights[0] > 0

    def runs_in_cache(self, samples: int) -> int:
        return max(_CACHE_BYTES // (4 * self.towers * self._widest * samples), 1)

    def _run(self, layers: Layers, norms: Layers, inputs: Tensor) -> Tensor:
        return _head(layers, self._features(layers, norms, inputs), inputs.shape[1])

    def _features(self, layers: Layers, norms: Layers, inputs: Tensor) -> Tensor:
        padding = -inputs.shape[1] % LINE
        hidden = (functional.pad(inputs, (0, 0, 0, padding)) if padding else inputs).mT
        for index, (weight, bias) in enumerate(layers[:-1]):
            hidden = affine(weight, bias, hidden)
            if norms:
                gain, shift = norms[index]
                hidden = normalised(hidden.mT, self.hiddens[index]).mT * gain + shift
            hidden = self._activate(hidden)
        return hidden

    def _policy_outputs(self, heads: Tensor, free: Tensor) -> Tensor:
        outputs = heads[:, : self.outputs] if heads.shape[1] > self.outputs else heads
        if not self.free_outputs:
            return outputs
        return torch.cat([outputs, free.expand(-1, -1, outputs.shape[2])], dim=1)
