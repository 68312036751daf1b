"""Computes a user's loss for all runs at once, and decides whether a CPU may do so.

A run's loss and gradient are, by definition, those of a call for that run alone. One batched call
stands in for these only where it gives the same bits, which takes two checks:

- Most elementwise kernels round differently in the tail of a tensor (see nets/mlp.py), and only now
  and then. So their names are checked: each must be exact, or work on whole vectors for each run.
- A sum that is taken in another order differs nearly always, so a trial on shaken inputs shows it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from packtune.engines.fused.nets.mlp import VECTOR

Stacked = Callable[[Sequence[Tensor]], Tensor]
"""Inputs with the run as their first axis -> the losses [runs]."""
_TRIAL_RUNS, _TRIALS = 5, 4

# These move or pick values, round exactly, or use the vector form for a tail too.
_EXACT = """
    _to_copy _unsafe_view arange cat clone constant_pad_nd copy empty empty_like eye fill flip full
    full_like gather index index_select lift_fresh masked_fill new_empty new_empty_strided new_full
    new_ones new_zeros ones ones_like repeat roll scalar_tensor scatter select_backward
    slice_backward sort stack topk tril triu where zero zeros zeros_like
    abs add ceil clamp clamp_max clamp_min div floor maximum minimum mse_loss mse_loss_backward mul
    nan_to_num neg reciprocal relu round rsub sgn sign sqrt sub threshold_backward
    exp log tanh xlogy
"""
# These reduce each row by itself. The trial shows whether batching has changed the order.
_BY_ROW = """
    _log_softmax _log_softmax_backward_data _softmax _softmax_backward_data amax amin cumsum
    index_put linalg_vector_norm logsumexp max mean median min scatter_add std sum var
"""
_SAFE = frozenset((_EXACT + _BY_ROW).split())
# A library picks their kernel by the size of the batch, and by where a matrix lies.
_PRODUCTS = ("mm", "mv", "dot", "conv", "linalg_", "cdist", "attention")


def copied(tensor: Tensor) -> Tensor:
    """An input that a loss may change in place, and that is aligned as for any other run."""
    return tensor.clone(memory_format=torch.contiguous_format)


def batched(of_run: Callable[..., Tensor], inputs: Sequence[Tensor]) -> Tensor:
    """`torch.func.vmap(of_run)(*inputs)`, whose handling of arguments costs as much as a loss."""
    functorch, runs = torch._C._functorch, len(inputs[0])
    level = functorch._vmap_increment_nesting(runs, "error")
    try:
        losses = of_run(*(functorch._add_batch_dim(copied(each), 0, level) for each in inputs))
        return functorch._remove_batch_dim(losses, level, runs, 0)
    finally:
        functorch._vmap_decrement_nesting()


class _Doubts(TorchDispatchMode):
    """Collects a reason for each operation whose result may depend on a run's place."""

    def __init__(self) -> None:
        super().__init__()
        self.reasons: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch would import its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__.removesuffix("_")
        is_square = name == "pow" and not isinstance(args[1], Tensor) and args[1] in (1, 2)
        is_fused = (kwargs or {}).get("alpha", 1) not in (1, -1)
        if op.is_view or is_square or (name in _SAFE and not is_fused):
            return result
        floats = (x for x in tree_leaves(result) if isinstance(x, Tensor) and x.is_floating_point())
        size = next((each.numel() for each in floats), 0)
        if any(part in name for part in _PRODUCTS):
            self.reasons.append(f"a batch would round its matrix product ({name}) differently")
        elif size % (VECTOR * _TRIAL_RUNS):
            self.reasons.append(
                f"a batch would round its {name.removesuffix('_backward')} differently, unless "
                f"that gets a multiple of {VECTOR} values"
            )
        return result


def why_bits_differ(at_once: Stacked, in_turn: Stacked, inputs: Sequence[Tensor]) -> str | None:
    """Why `at_once` cannot stand in for `in_turn` on inputs like these, if that is so."""
    generator = torch.Generator().manual_seed(0)
    for trial in range(_TRIALS):
        shaken = [_shaken(each, generator) for each in inputs]
        if trial == 0:
            with _Doubts() as doubts:
                _with_gradients(at_once, shaken)
            if doubts.reasons:
                return doubts.reasons[0]
        pairs = zip(_with_gradients(at_once, shaken), _with_gradients(in_turn, shaken), strict=True)
        if not all(torch.allclose(*pair, rtol=0, atol=0, equal_nan=True) for pair in pairs):
            return "a batch would round it differently"
    return None


def _shaken(given: Tensor, generator: torch.Generator) -> Tensor:
    """The first run's input for several runs, with each float a little off.

    A first minibatch is too plain for a trial: its KL divergence is 0, and so may be a coefficient.
    """
    rows = given.detach()[:1].repeat_interleave(_TRIAL_RUNS, dim=0)
    if not rows.is_floating_point():
        return rows
    noise = torch.rand(rows.shape, generator=generator)
    rows = torch.where(rows == 0, 0.1 * noise, rows * (1 - 1e-3 * noise))
    return rows.requires_grad_(given.requires_grad)


def _with_gradients(function: Stacked, inputs: Sequence[Tensor]) -> list[Tensor]:
    losses, leaves = function(inputs), [each for each in inputs if each.requires_grad]
    if not (leaves and losses.requires_grad):
        return [losses]
    return [losses, *torch.autograd.grad(losses.sum(), leaves, materialize_grads=True)]
