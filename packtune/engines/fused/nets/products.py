"""Batched matrix products in which no matrix's bits depend on how many others there are."""

from collections.abc import Callable

import torch
from torch import Tensor

# On a CPU that has instructions for half precision, torch hands a batch with more multiplications
# than this to oneDNN, which rounds in its own way.
_MOST_WITHOUT_ONEDNN = 16**3


def affine(left: Tensor, bias: Tensor, right: Tensor) -> Tensor:
    """left @ right + bias, for a batch of matrices."""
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
