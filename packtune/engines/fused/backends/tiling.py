"""Cuts a stack into tiles: as many runs as are trained at a time, to stay in the CPU's cache."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from packtune.engines.fused.state import Tensors


class Tile(NamedTuple):
    """Some rows of a stack. `padded_rows` adds repeats of the first, to fill a fixed tile."""

    rows: list[int]
    padded_rows: list[int]

    def _is_all_of(self, tensor: Tensor) -> bool:
        return self.padded_rows == list(range(len(tensor)))

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_all_of(tensor) else tensor[self.padded_rows]

    @contextlib.contextmanager
    def borrowed(self, state: Tensors) -> Iterator[Tensors]:
        """The tile's part of the state. Changes to its rows are written back."""
        part = {name: self.of(tensor) for name, tensor in state.items()}
        yield part
        for name, tensor in state.items():
            if part[name] is not tensor:
                tensor[self.rows] = part[name][: len(self.rows)]


class Tiling(NamedTuple):
    """Cuts rows into tiles of at most `size` runs.

    If `fixed`, each is padded to that size: compiled code and a GPU's kernels follow the shape.
    """

    size: int
    fixed: bool = False

    def tiles(self, rows: Sequence[int]) -> Iterator[Tile]:
        even = math.ceil(len(rows) / math.ceil(len(rows) / self.size)) if rows else 1
        size = self.size if self.fixed else even
        for start in range(0, len(rows), size):
            own = list(rows[start : start + size])
            yield Tile(own, own + own[:1] * (size - len(own)) if self.fixed else own)
