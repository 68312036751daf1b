"""Finds the kernel's layers in a torch module, however its `forward` is written.

The module is called on tensors that hold the *numbers* of values (see layers.py) and of weights, in
the place of the values themselves. A call that only moves entries about, such as a slice or a
flattening, then moves their numbers. A call that computes is noted as a layer, and gives new
numbers. Any other call ends the attempt.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from packtune.engines.fused.backends.base import Unsuited
from packtune.engines.fused.backends.c.layers import ACTIVATIONS, Layer, Layers
from packtune.engines.fused.nets.base import HeadLayout

# Each sample's numbers are `_APART` higher than the last one's. All must be exact as floats.
_SAMPLES, _APART, _MOST_WEIGHTS = 3, 2**22, 2**24
# A block of more values than this is far beyond the cache, and torch's convolutions are faster.
_MOST_VALUES = 2**15
_MOVING = """
    view view_as reshape reshape_as flatten unflatten squeeze unsqueeze permute transpose movedim t
    T mT contiguous clone expand expand_as getitem setitem narrow select index_select split chunk
    tensor_split unbind cat concat concatenate stack flip roll to float type_as new_empty shape size
    dim ndim numel len iter dtype device is_floating_point is_cuda is_cpu requires_grad
    is_contiguous storage_offset"""
_COMPUTING = "linear conv2d layer_norm leaky_relu add mul div truediv dropout"
_IN_PLACE = {"iadd": "add", "imul": "mul", "itruediv": "div"}


def trace(
    call: Callable[[Tensor, Tensor], Sequence[Tensor]], size: int, features: int, heads: HeadLayout
) -> Layers:
    """`call` is one run's net: (weights, observations) -> `Heads`' fields. Raises Unsuited."""
    if size >= _MOST_WEIGHTS:
        raise Unsuited(f"the model has {size:,} weights, too many for the C kernel")
    tracer = _Tracer(features)
    weights, seen = -1 - torch.arange(float(size)), _for_each_sample(1 + np.arange(features))
    with torch.no_grad(), tracer:
        outputs, values = call(weights, seen)
    free = outputs[heads.outputs :, 0]
    policy = tracer.whole_layer(_numbers(outputs[: heads.outputs].T))
    value = tracer.whole_layer(_numbers(values))
    assert policy
    assert value
    return Layers(
        features,
        _merged(tracer.layers),
        [[policy, value]] if heads.shared else [[policy], [value]],
        heads.outputs,
        len(free),
        _offset(free) if len(free) else 0,
        tracer.scales(),
    )


def _for_each_sample(numbers: np.ndarray) -> Tensor:
    return torch.tensor(np.add.outer(_APART * np.arange(_SAMPLES), numbers), dtype=torch.float32)


def _numbers(values: Any) -> np.ndarray:
    """The numbers of one sample's entries. All samples must have gone the same way."""
    if isinstance(values, Tensor) and values.dim() and len(values) == _SAMPLES:
        numbers = values[0].long().numpy()
        if ((numbers > 0) & (numbers < _APART)).all() and values.equal(_for_each_sample(numbers)):
            return numbers
    raise Unsuited("the C kernel computes only on a batch of activations, with the samples first")


def _offset(weights: Tensor | None) -> int:
    """Where these weights begin in a run's row. They must lie there in this order."""
    if weights is None:
        return -1
    found = (-1 - weights.flatten()).numpy()
    if found[0] < 0 or not np.array_equal(found, found[0] + np.arange(len(found))):
        raise Unsuited("the C kernel takes a layer's weights only as they are, and not frozen")
    return int(found[0])


class _Tracer(TorchFunctionMode):
    """Each method `_NAME` below stands in for torch's function of that name, with its keywords."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.layers: list[Layer] = []
        self._features = features
        # A feature's number after it was multiplied by a constant is `features` higher.
        self._factors, self._next = np.full(features, np.nan, np.float32), 1 + 2 * features

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        written = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        name = written.strip("_")
        if name in _MOVING.split():
            result = func(*args, **kwargs)
            if all(_is_float32(each) for each in tree_leaves(result)) or not _is_float32(args[0]):
                return result
        in_place = kwargs.pop("inplace", False) or written == f"{name}_" or name in _IN_PLACE
        name = _IN_PLACE.get(name, name)
        if name in _COMPUTING.split():
            result = getattr(self, f"_{name}")(*args, **kwargs)
        elif name in ACTIVATIONS:
            result = self._activation(name, *args, **kwargs)
        else:
            raise Unsuited(f"the C kernel has no '{name}', which the model calls")
        return args[0].copy_(result) if in_place else result

    def _new(self, outs: int, taps: np.ndarray, **fields: Any) -> np.ndarray:
        """Add a layer, and return its units' numbers as [outs, pixels]."""
        self.layers.append(layer := Layer(self._next, outs, taps, **fields))
        self._next += len(layer.units)
        if self._next > _MOST_VALUES:
            raise Unsuited(f"the C kernel keeps at most {_MOST_VALUES:,} values for each sample")
        return layer.units.reshape(outs, -1)

    def _product(self, taps: np.ndarray, weight: Tensor, bias: Tensor | None) -> np.ndarray:
        places = {"weight_at": _offset(weight), "bias_at": _offset(bias)}
        return self._new(len(weight), taps, stride=taps.shape[1], **places)

    def _each_entry(self, terms: list[np.ndarray], **fields: Any) -> Tensor:
        """A layer with no weights. Its units are in the order of the first term's numbers."""
        order = np.argsort(terms[0], axis=None, kind="stable")
        taps = np.stack([each.ravel()[order] for each in terms], axis=1)
        units = np.empty(len(order), np.int64)
        units[order] = self._new(1, taps, **fields)[0]
        return _for_each_sample(units.reshape(terms[0].shape))

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        *leading, depth = (seen := _numbers(input)).shape
        units = self._product(seen.reshape(-1, depth), weight, bias)
        return _for_each_sample(units.T.reshape(*leading, len(weight)).copy())

    def _conv2d(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        groups: int = 1,
    ) -> Tensor:
        if groups != 1:
            raise Unsuited("the C kernel has no grouped convolution")
        # Each of these filters picks one entry of the window, so torch does all the geometry.
        planes, window = torch.from_numpy(_numbers(input)).double()[:, None], weight.shape[2:]
        picking = torch.eye(window.numel()).double().view(-1, 1, *window)
        picked = functional.conv2d(planes, picking, None, stride, padding, dilation).round().long()
        taps = picked.permute(2, 3, 1, 0).flatten(2).flatten(0, 1).numpy()
        units = self._product(taps, weight.permute(0, 2, 3, 1), bias)
        return _for_each_sample(units.reshape(len(weight), *picked.shape[2:]))

    def _layer_norm(
        self,
        input: Tensor,
        normalized_shape: Sequence[int],
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        seen = _numbers(input)
        if np.prod(normalized_shape) != seen.size or eps <= 0:
            raise Unsuited("the C kernel's layer norm spans all of a sample's activations")
        places = {"gain_at": _offset(weight), "shift_at": _offset(bias)}
        units = self._new(1, seen.reshape(-1, 1), epsilon=eps, **places)
        return _for_each_sample(units.reshape(seen.shape))

    def _activation(self, name: str, input: Tensor, *more: Any, **options: Any) -> Tensor:
        if not {*more, *options.values()} <= ({1.0, False} if name == "elu" else {"none", False}):
            raise Unsuited(f"the C kernel has {name} only in its usual form")
        return self._each_entry([_numbers(input)], activation=name)

    def _leaky_relu(self, input: Tensor, negative_slope: float = 0.01) -> Tensor:
        if negative_slope <= 0:
            raise Unsuited("the C kernel has leaky_relu only in its usual form")
        return self._each_entry([_numbers(input)], activation="leaky_relu", leak=negative_slope)

    def _add(self, input: Tensor, other: Any, alpha: float = 1) -> Tensor:
        if alpha != 1 or not isinstance(other, Tensor) or input.shape != other.shape:
            raise Unsuited("the C kernel adds only activations of one shape")
        return self._each_entry([_numbers(input), _numbers(other)])

    def _dropout(self, input: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
        if p and training:
            raise Unsuited("the C kernel has no dropout")
        return input

    def _mul(self, input: Tensor, other: Any) -> Tensor:
        seen = _numbers(input)
        if isinstance(other, int | float) and seen.max() <= self._features:
            earlier = self._factors[seen - 1]
            if (np.isnan(earlier) | (earlier == np.float32(other))).all():
                self._factors[seen - 1] = other
                return _for_each_sample(seen + self._features)
        raise Unsuited("the C kernel multiplies only the observation, by one constant")

    def _div(self, input: Tensor, other: Any, rounding_mode: str | None = None) -> Tensor:
        is_plain = isinstance(other, int | float) and other and not rounding_mode
        return self._mul(input, 1 / other if is_plain else None)

    _truediv = _div

    def scales(self) -> np.ndarray | None:
        """Each feature's factor. Layers then read the scaled ones under their first numbers."""
        is_scaled = ~np.isnan(self._factors)
        if not is_scaled.any():
            return None
        for layer in self.layers:
            taps, count = layer.taps, self._features
            if is_scaled[taps[(taps > 0) & (taps <= count)] - 1].any():
                raise Unsuited("the C kernel reads a feature either scaled or as it is")
            layer.taps = np.where((taps > count) & (taps <= 2 * count), taps - count, taps)
        return np.where(is_scaled, self._factors, np.float32(1))

    def whole_layer(self, numbers: np.ndarray) -> Layer | None:
        return next(_with_units(self.layers, numbers), None)


def _is_float32(each: Any) -> bool:
    return not isinstance(each, Tensor) or each.dtype == torch.float32


def _with_units(layers: list[Layer], numbers: np.ndarray) -> Iterator[Layer]:
    return (each for each in layers if np.array_equal(each.units, numbers.ravel()))


def _merged(layers: list[Layer]) -> list[Layer]:
    """Move each layer norm and activation into the layer before, where nothing else reads that."""
    kept: list[Layer] = []
    for layer in layers:
        source = next(_with_units(kept, layer.taps), None)
        only_finishes = layer.weight_at < 0 and layer.taps.shape[1] == 1
        is_open = (
            source and source.activation == "linear" and not (source.epsilon and layer.epsilon)
        )
        if not (source and only_finishes and is_open and sum(x.reads(source) for x in layers) == 1):
            kept.append(layer)
            continue
        source.first, source.activation, source.leak = layer.first, layer.activation, layer.leak
        if layer.epsilon:
            source.epsilon = layer.epsilon
            source.gain_at, source.shift_at = layer.gain_at, layer.shift_at
    return kept
