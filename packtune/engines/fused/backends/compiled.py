"""The back end of `compile: torch`: the eager code under `torch.compile`."""

from typing import Any

import torch

from packtune.engines.compilers import c_compiler
from packtune.engines.fused.backends.base import Backend, Function, Workload
from packtune.engines.fused.backends.descent import GradientDescent, Loss
from packtune.engines.fused.backends.optimiser import Optimiser
from packtune.engines.fused.backends.tiling import Tiling

# The most runs that compiled code takes at a time on a CPU. A lone run pays for all of them.
_LARGEST_TILE = 8


class CompiledBackend(Backend):
    name = "torch"
    starts_quickly = False

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        return workload.params.compile == "torch"

    def __init__(self, workload: Workload) -> None:
        self._on_cpu = workload.setup.device.type == "cpu"
        self.compiler = (c_compiler("CXX", "g++") if self._on_cpu else c_compiler()).version
        super().__init__(workload)
        # An actor serves trial after trial, and torch gives up on a function after a few shapes.
        torch.compiler.reset()

    def free_tiling(self) -> Tiling:
        return Tiling(min(super().free_tiling().size, _LARGEST_TILE), fixed=True)

    def compiled_for_acting(self, function: Function) -> Function:
        """Not for MLPs on a CPU: their stack shrinks as runs end, and would compile each time."""
        shrinks = self._on_cpu and self.workload.params.stacks
        return function if shrinks else _compiled(function)

    def descent(self, loss: Loss, optimiser: Optimiser, dtype: torch.dtype) -> GradientDescent:
        descent = super().descent(loss, optimiser, dtype)
        descent.compile_with(_compiled)
        return descent


def _compiled(function: Any) -> Any:
    # Left to itself, torch times several forms of a GPU reduction and keeps the fastest.
    options: Any = {"deterministic": True, "compile_threads": 1}
    return torch.compile(function, dynamic=False, options=options)
