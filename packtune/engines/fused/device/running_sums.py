"""Running sums over a whole rollout, in few launches."""

import functools

import torch
from torch import Tensor

from packtune.engines.fused.device.capture import PIECE_STEPS, Graphs
from packtune.engines.fused.reductions import Reductions

# A step is two kernels, so a piece can be far longer than one of a rollout.
_STEPS = 8 * PIECE_STEPS


class RecordedReductions(Reductions):
    """Gives the bits of torch's running sums, from a CUDA graph that takes a piece at a time."""

    def __init__(self, graphs: Graphs) -> None:
        self._graphs = graphs

    def accumulate(self, values: Tensor, decays: Tensor, backwards: bool = False) -> Tensor:
        order = slice(None, None, -1 if backwards else 1)
        pieces = list(zip(values.split(_STEPS, 1), decays.split(_STEPS, 1), strict=True))
        totals, total = [], torch.zeros_like(values[:, 0], dtype=torch.result_type(values, decays))
        for piece in pieces[order]:
            variant = piece[0].shape, values.dtype, decays.dtype, backwards
            of_piece = functools.partial(self.accumulate_from, backwards=backwards)
            totals.append(self._graphs.of(of_piece, {}, "a running sum", variant)(total, *piece))
            total = totals[-1][:, 0 if backwards else -1]
        return torch.cat(totals[order], dim=1)
