"""How each torch operator is computed for all runs at once, with the bits that it has for one.

A rule turns a traced step into a function of its tensors, which now have the runs as their first
axis. mlp.py names the traps. An operator without a rule is called run by run, so any module works.
Each choice between forms rests on the traced step alone, and never on the number of runs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from packtune.engines.fused.nets.mlp import LINE, VECTOR, round_up
from packtune.engines.fused.nets.tracing import Step, aten

Batched = Callable[..., Any]
Rule = Callable[[Step], Batched | None]
_LINE_BYTES = 4 * LINE
# A product of more multiplications than this gains nothing by a batch, in which a lone run doubles.
_LARGEST_PRODUCT = 2**22
# As tensors, which torch would else make at each call.
_ONE, _TWO = torch.tensor(1.0), torch.tensor(2.0)
# These round once, or not at all, so their vector and scalar forms agree.
_EXACT = frozenset(
    """add sub rsub mul div neg abs sqrt relu threshold_backward where masked_fill clamp clamp_min
    clamp_max maximum minimum hardtanh eq ne lt le gt ge isnan logical_and logical_or logical_not
    bitwise_and bitwise_or bitwise_not""".split()  # noqa: SIM905
)
# Elementwise, although some versions of torch do not tag them so.
_ELEMENTWISE = frozenset(
    f"{name}{suffix}"
    for name in ("gelu", "silu", "mish", "elu", "leaky_relu", "softplus", "hardtanh", "hardswish")
    for suffix in ("", "_backward")
)


def batched(step: Step) -> Batched:
    """The step as a function of all runs' tensors. Constants keep the shape that they had."""
    if step.op in _RULES:
        function = _RULES[step.op](step)
        function = function and _with_constants_repeated(function, step.varying)
    elif torch.Tag.pointwise in step.op.tags or step.op.overloadpacket.__name__ in _ELEMENTWISE:
        function = _elementwise(step)
    else:
        function = None
    return function or _run_by_run(step)


def _with_constants_repeated(function: Batched, varying: list[bool]) -> Batched:
    if all(varying):
        return function
    first = varying.index(True)

    def repeating(*tensors: Tensor) -> Any:
        runs, pairs = tensors[first].shape[0], zip(tensors, varying, strict=True)
        return function(*(x if varies else x.expand(runs, *x.shape) for x, varies in pairs))

    return repeating


def _order(example: Tensor) -> list[int]:
    """A tensor's axes as they lie in memory, the outermost first."""
    if 0 in example.stride():
        return list(range(example.dim()))
    return sorted(range(example.dim()), key=lambda axis: -example.stride()[axis])


def _dense_strides(example: Tensor) -> tuple[int, ...]:
    strides, size = [0] * example.dim(), 1
    for axis in reversed(_order(example)):
        strides[axis], size = size, size * max(example.shape[axis], 1)
    return tuple(strides)


def _aligned_empty(like: Tensor, runs: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    apart = round_up(math.prod(shape), _LINE_BYTES // like.element_size())
    return like.new_empty_strided((runs, *shape), (apart, *strides))


def _laid_out(tensor: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The tensor, or a copy, in which each run has these strides and starts on a cache line."""
    found = tensor.stride()
    is_aligned = not (found[0] * tensor.element_size() | tensor.data_ptr()) % _LINE_BYTES
    if found[1:] == strides and is_aligned:
        return tensor
    return _aligned_empty(tensor, len(tensor), tensor.shape[1:], strides).copy_(tensor)


def _run_by_run(step: Step) -> Batched:
    """Call the operator for each run, on tensors that lie in memory alike for all."""
    call, first = step.call(), step.varying.index(True)
    pairs = zip(step.tensors, step.varying, strict=True)
    layouts = [_dense_strides(example) if varies else None for example, varies in pairs]
    shapes = [None if x is None else (x.shape, _dense_strides(x)) for x in step.results]

    def function(*tensors: Tensor) -> Any:
        runs = len(tensors[first])
        columns = [
            [tensor] * runs if strides is None else _laid_out(tensor, strides).unbind()
            for tensor, strides in zip(tensors, layouts, strict=True)
        ]
        results: list[Any] = []
        for run, own in enumerate(zip(*columns, strict=True)):
            result = call(*own)
            parts = list(zip(result if len(shapes) > 1 else [result], shapes, strict=True))
            results = results or [shape and _aligned_empty(x, runs, *shape) for x, shape in parts]
            for whole, (part, shape) in zip(results, parts, strict=True):
                if shape:
                    whole[run].copy_(part)
        return results if len(shapes) > 1 else results[0]

    return function


def _elementwise(step: Step) -> Batched | None:
    (result, *others), examples = step.results, step.tensors
    pairs = list(zip(examples, step.varying, strict=True))
    # A number with an axis of runs would have a say in the result's dtype, which it had not.
    is_mixed = len({each.dtype for each in examples} - {torch.bool}) > 1
    if others or result is None or (is_mixed and any(v and not x.dim() for x, v in pairs)):
        return None
    named, call = step.named(), step.call()
    if step.op is aten.tanh.default and result.dtype == torch.float32 and result.is_cpu:
        call = _quick_tanh
    is_plain = named.get("alpha", 1) == 1 and not named.get("rounding_mode")
    if step.op.overloadpacket.__name__ not in _EXACT or not is_plain:
        call = _in_whole_vectors(call, result, [varies or x.dim() > 0 for x, varies in pairs])
    widened = [
        (slice(None), *[None] * (result.dim() - x.dim())) if v and x.dim() < result.dim() else None
        for x, v in pairs
    ]
    if not any(widened):
        return call
    return lambda *tensors: call(
        *[x[index] if index else x for x, index in zip(tensors, widened, strict=True)]
    )


def _quick_tanh(inputs: Tensor) -> Tensor:
    """tanh(x) = 2 sigmoid(2x) - 1, as in mlp.py."""
    return (inputs + inputs).sigmoid_().mul_(_TWO).sub_(_ONE)


def _in_whole_vectors(call: Batched, result: Tensor, has_axes: list[bool]) -> Batched:
    """Compute on flat tensors that are padded, so that no element is in a loop's scalar tail."""
    if all(has_axes) and result.dim() and result.is_contiguous() and not result.numel() % VECTOR:
        usual = result.shape
    else:
        usual = None
    order = [0, *(axis + 1 for axis in _order(result))]
    back = [order.index(axis) for axis in range(len(order))]

    def function(*tensors: Tensor) -> Tensor:
        if all(each.shape[1:] == usual and each.is_contiguous() for each in tensors):
            return call(*tensors)
        wide = [each.permute(order) for each in torch.broadcast_tensors(*tensors)]
        size = wide[0].numel()
        flat = (each.contiguous().view(-1) for each in wide)
        padded = (
            functional.pad(each, (0, -size % VECTOR)) if size % VECTOR else each for each in flat
        )
        given = (x if axes else own for x, axes, own in zip(padded, has_axes, tensors, strict=True))
        return call(*given)[:size].view(wide[0].shape).permute(back)

    return function


def _product(step: Step) -> Batched | None:
    """mm and bmm, and addmm and baddbmm, whose first tensor is added to the product."""
    *added, left, right = step.tensors
    named, shape = step.named(), (*left.shape[:-1], right.shape[-1])
    is_small = 0 < left.numel() * right.shape[-1] <= _LARGEST_PRODUCT
    is_scaled = named.get("alpha", 1) != 1 or named.get("beta", 1) != 1
    if is_scaled or not left.is_floating_point() or (left.is_cpu and not is_small):
        return None
    multiply = _matrix_product(left, right) if left.is_cpu else torch.bmm
    index = (slice(None), *[None] * (len(shape) - added[0].dim())) if added else ()

    def function(*tensors: Tensor) -> Tensor:
        first, second = tensors[-2:]
        if len(shape) == 2:
            result = multiply(first, second)
        else:
            result = multiply(first.flatten(0, 1), second.flatten(0, 1)).unflatten(
                0, (-1, shape[0])
            )
        return result.add_(tensors[0][index]) if index else result

    return function


def _matrix_product(left: Tensor, right: Tensor) -> Batched:
    """A CPU's bmm for matrices like these: all aligned, and never one alone.

    Half precision is multiplied as float32 and rounded once, as in a kernel of its own. torch
    would choose among such kernels by the size of the batch.
    """
    if right.shape[-1] < LINE <= left.shape[-2] and left.stride(-1) != 1:
        # The transposed product is several times faster, as it has whole vectors in its rows.
        transposed = _matrix_product(right.mT, left.mT)
        return lambda first, second: transposed(second.mT, first.mT).mT
    layouts = [_dense_strides(each if each.dim() == 2 else each[0]) for each in (left, right)]
    shape, dtype = (left.shape[-2], right.shape[-1]), left.dtype
    is_half, is_aligned = left.element_size() < 4, not math.prod(shape) % LINE

    def multiply(first: Tensor, second: Tensor) -> Tensor:
        if is_half:
            first, second = first.float(), second.float()
        first, second = _laid_out(first, layouts[0]), _laid_out(second, layouts[1])
        if is_lone := first.shape[0] == 1:
            first, second = first.expand(2, -1, -1), second.expand(2, -1, -1)
        if is_aligned:
            result = torch.bmm(first, second)
        else:
            out = _aligned_empty(first, len(first), shape, (shape[1], 1))
            result = torch.bmm(first, second, out=out)
        result = result[:1] if is_lone else result
        return result.to(dtype) if is_half else result

    return multiply


def _reshape(step: Step) -> Batched:
    shape = step.results[0].shape  # type: ignore[union-attr]
    return lambda tensor: tensor.reshape(tensor.shape[0], *shape)


def _expand(step: Step) -> Batched:
    shape = step.results[0].shape  # type: ignore[union-attr]
    index = (slice(None), *[None] * (len(shape) - step.args[0].dim()))
    return lambda tensor: tensor[index].expand(-1, *shape)


def _transpose(step: Step) -> Batched:
    return (lambda tensor: tensor.mT) if step.args[0].dim() == 2 else lambda tensor: tensor


def _permute(step: Step) -> Batched:
    axes = [0, *_shifted(step.args[1])]
    return lambda tensor: tensor.permute(axes)


def _shifted(axes: Any) -> Any:
    return axes + (axes >= 0) if isinstance(axes, int) else [_shifted(each) for each in axes]


def _along_axes(step: Step) -> Batched | None:
    """An operator that computes nothing inexact, and names the axes on which it works."""
    axes = {n: each for n, each in step.named().items() if n in ("dim", "dims", "dim0", "dim1")}
    if any(each in (None, []) for each in axes.values()) or not step.tensors[0].dim():
        return None
    return step.call(**{name: _shifted(each) for name, each in axes.items()})


def _concatenate(step: Step) -> Batched | None:
    if len({each.dim() for each in step.tensors}) > 1:
        return None
    axis = _shifted(step.named()["dim"])
    if step.op is aten.stack.default:
        return lambda *tensors: torch.stack(tensors, axis)
    return lambda *tensors: torch.cat(tensors, axis)


def _scatter_into_zeros(step: Step) -> Batched:
    """The gradient of a slice, or of the selection of one index."""
    _, shape, axis, *where = step.args
    view = aten.slice.Tensor if step.op is aten.slice_backward.default else aten.select.int

    def function(gradient: Tensor) -> Tensor:
        result = gradient.new_zeros(gradient.shape[0], *shape)
        view(result, _shifted(axis), *where).copy_(gradient)
        return result

    return function


def _contiguous(function: Batched | None) -> Batched | None:
    return function and (lambda *tensors: function(*[each.contiguous() for each in tensors]))


def _reduce(step: Step) -> Batched | None:
    """A sum's order follows the layout, which is made that of the trace, with the runs outside."""
    if not (example := step.args[0]).dim():
        return None
    named = step.named()
    axes = _shifted(named.get("dim") or range(example.dim()))
    reduce = torch.mean if step.op.overloadpacket is aten.mean else torch.sum
    keeps, dtype, strides = named.get("keepdim", False), named["dtype"], _dense_strides(example)
    size = example.numel()

    def function(tensor: Tensor) -> Tensor:
        if tensor.stride() != (size, *strides):
            tensor = tensor.new_empty_strided(tensor.shape, (size, *strides)).copy_(tensor)
        return reduce(tensor, axes, keeps, dtype=dtype)

    return function


def _softmax(step: Step) -> Batched | None:
    """Over the last axis, each row is computed by itself."""
    axes = step.args[0].dim()
    is_last = axes and step.named()["dim"] in (-1, axes - 1)
    return _contiguous(step.call(dim=-1)) if is_last else None


def _layer_norm(step: Step) -> Batched | None:
    """Each row is computed by itself. The kernel is twice as fast if it has a gain and shift."""
    named = step.named()
    if named["weight"] is not None or named["bias"] is not None:
        return None
    if step.op is aten.native_layer_norm_backward.default:
        return _contiguous(step.call())
    shape, eps = named["normalized_shape"], named["eps"]
    gain, shift = named["input"].new_ones(shape), named["input"].new_zeros(shape)
    return lambda tensor: torch.native_layer_norm(tensor.contiguous(), shape, gain, shift, eps)


def _convert(step: Step) -> Batched | None:
    """A copy, perhaps to another dtype. Since no step changes a tensor, none need be made."""
    result = step.results[0]
    assert result is not None
    dtype, is_moved = result.dtype, result.device != step.args[0].device
    return None if is_moved else lambda tensor: tensor.to(dtype)


def _rules(rule: Rule, names: str) -> dict[Any, Rule]:
    overloads = (name.partition(".") for name in names.split())
    return {getattr(getattr(aten, name), form or "default"): rule for name, _, form in overloads}


_RULES = {
    **_rules(_product, "mm bmm addmm baddbmm"),
    **_rules(_reshape, "view _unsafe_view unsqueeze squeeze squeeze.dim squeeze.dims"),
    **_rules(_expand, "expand"),
    **_rules(_transpose, "t"),
    **_rules(_permute, "permute"),
    **_rules(_along_axes, "transpose.int slice.Tensor select.int split.Tensor split_with_sizes"),
    **_rules(_along_axes, "unbind.int slice_scatter select_scatter flip gather amax amin max.dim"),
    **_rules(_along_axes, "unsafe_split.Tensor"),
    **_rules(_concatenate, "cat stack"),
    **_rules(_scatter_into_zeros, "slice_backward select_backward"),
    **_rules(_reduce, "sum sum.dim_IntList mean mean.dim"),
    **_rules(_softmax, "_softmax _safe_softmax _softmax_backward_data"),
    **_rules(_layer_norm, "native_layer_norm native_layer_norm_backward"),
    **_rules(_convert, "clone _to_copy"),
}
