"""Lets a user's module that makes float32 values, as by `x.float()`, run on half weights."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from packtune.engines.precision import DTYPES
from packtune.hyperparameters.base import AlgorithmParams

# These raise unless their input has the dtype of their weights.
_STRICT = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.LayerNorm, nn.GroupNorm, nn.MultiheadAttention)


def call_in(
    dtype: torch.dtype, module: nn.Module, seen: Tensor, instead: Mapping[str, Tensor] | None = None
) -> Tensor:
    """Call a module as an engine does, with its parameters and buffers, or `instead`, converted."""
    tensors = instead or dict(module.named_parameters()) | dict(module.named_buffers())
    converted = {n: x.to(dtype) if x.is_floating_point() else x for n, x in tensors.items()}
    return functional_call(module, converted, (seen.clone(),))


def convert_where_needed(encoder: nn.Module, params: AlgorithmParams, size: int) -> None:
    """If it fails on half weights, convert each layer's input and the result to their dtype."""
    used = {DTYPES[each] for each in params.learner_precisions.values()}
    for dtype in (used | {DTYPES[params.inference_precision]}) - {torch.float32}:
        with contextlib.suppress(RuntimeError):
            if call_in(dtype, encoder, torch.zeros(2, size)).dtype == dtype:
                continue
        _convert(encoder)
        return


def _convert(encoder: nn.Module) -> None:
    for layer in encoder.modules():
        if isinstance(layer, _STRICT):
            layer.register_forward_pre_hook(_converted_inputs)
    encoder.register_forward_hook(_converted_result)


def _converted_inputs(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(_as_half_weights(layer, each) for each in inputs)


def _converted_result(encoder: nn.Module, _: Any, result: Tensor) -> Tensor:
    return _as_half_weights(encoder, result)


def _as_half_weights(module: nn.Module, value: Any) -> Any:
    weight = next(module.parameters(), None)
    if weight is None or weight.dtype == torch.float32:
        return value
    return value.to(weight.dtype) if torch.is_tensor(value) and value.is_floating_point() else value
