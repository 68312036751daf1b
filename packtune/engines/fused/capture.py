"""CUDA graphs: a function's kernels are recorded once, and then launched as one."""

import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map


class CapturedGraph:
    """Calls a function of tensors as a CUDA graph. Its shapes and control flow must never change.

    The first call runs as usual, on the tensors that the graph will read, so that compiling and the
    libraries' lazy allocations are over before the second call is recorded. Other tensors that the
    function reads or writes must stay at the same addresses.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._inputs: tuple[Any, ...] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Any) -> Any:
        if self._inputs is None:
            self._inputs = held = tree_map(torch.clone, inputs)
            return tree_map(torch.clone, self._function(*held))
        if self._graph is None:
            gc.collect()  # Freeing an earlier trial's graph would break the recording.
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as the one that reads the card's load, are not being recorded.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
            self._graph = graph
        for held, given in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            held.copy_(given)
        self._graph.replay()
        return tree_map(torch.clone, self._outputs)
