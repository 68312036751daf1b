"""Trains some runs of a stack at a time."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from packtune.sweeps.engines.fused.optimiser import Tensors


class Tile(NamedTuple):
    """`lanes` are the `members`, followed by repeats of the first that fill the tile."""

    members: list[int]
    lanes: list[int]

    def _is_all_of(self, tensor: Tensor) -> bool:
        return self.lanes == list(range(len(tensor)))

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self._is_all_of(tensor) else tensor[self.lanes]

    @contextlib.contextmanager
    def borrowed(self, state: Tensors) -> Iterator[Tensors]:
        """The tile's part of the state. What happens to its members is written back."""
        part = {name: self.of(tensor) for name, tensor in state.items()}
        yield part
        for name, tensor in state.items():
            if part[name] is not tensor:
                tensor[self.members] = part[name][: len(self.members)]


class Tiling(NamedTuple):
    """At most `size` runs to a tile. Where it is `fixed`, every tile is filled to that size:
    compiled code and a GPU's choice of kernels both follow the shape."""

    size: int
    fixed: bool = False

    def tiles(self, lanes: Sequence[int]) -> Iterator[Tile]:
        even = math.ceil(len(lanes) / math.ceil(len(lanes) / self.size)) if lanes else 1
        size = self.size if self.fixed else even
        for start in range(0, len(lanes), size):
            members = list(lanes[start : start + size])
            yield Tile(members, members + members[:1] * (size - len(members)) * self.fixed)
