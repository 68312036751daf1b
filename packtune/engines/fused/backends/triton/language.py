"""What the kernels need so that they run both compiled and in Triton's interpreter."""

from typing import Any

import triton
import triton.language as tl

IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def _interpreted_loop(*bounds: Any, disable_licm: bool = False) -> range:
    """The interpreter holds a scalar as an array of one element, which `range` does not take."""
    return range(*(each.handle.data.item() if tl.tensor is type(each) else each for each in bounds))


loop = _interpreted_loop if IS_INTERPRETED else tl.range
"""`range`, with bounds that may be known only when the kernel runs.

`disable_licm` keeps the compiler from computing a large body's addresses before the loop, for which
there are too few registers.
"""
