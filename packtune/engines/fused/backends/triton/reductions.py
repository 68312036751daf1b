"""Sums and running sums for one run at a time. torch's choose their order by the stack's size."""

import triton
import triton.language as tl

from packtune.engines.fused.backends.triton.language import loop

COLUMNS = tl.constexpr(128)
"""The columns that one program takes."""


@triton.jit(do_not_specialize=["length"])
def sum_rows(Values, Out, length):
    """Values [rows, length] -> Out [rows]. The grid is (rows,)."""
    row = tl.program_id(0).to(tl.int64)
    total = tl.zeros((COLUMNS,), Values.dtype.element_ty)
    for first in loop(0, length, COLUMNS):
        at = first + tl.arange(0, COLUMNS)
        total += tl.load(Values + row * length + at, at < length, 0.0)
    tl.store(Out + row, tl.sum(total))


@triton.jit(do_not_specialize=["steps", "columns"])
def accumulate(Values, Decays, Out, steps, columns, BACKWARDS: tl.constexpr):
    """out[t] = values[t] + decays[t] out[t - 1], or with t + 1. All are [runs, steps, columns].

    The grid is (runs, blocks of columns).
    """
    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS,), Values.dtype.element_ty)
    for count in loop(0, steps, 1):
        step = steps - 1 - count if BACKWARDS else count
        at = (tl.program_id(0).to(tl.int64) * steps + step) * columns + column
        decay = tl.load(Decays + at, column < columns, 0.0)
        total = tl.load(Values + at, column < columns, 0.0) + decay * total
        tl.store(Out + at, total, column < columns)
