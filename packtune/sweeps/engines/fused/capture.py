"""CUDA graphs: a function's kernels are recorded once, and then launched as one."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map


class Replayed:
    """Stands in for a function of tensors whose shapes and control flow never change.

    The first call runs as usual, which also makes the libraries' lazy allocations. The second is
    recorded. Other tensors that the function reads or writes must stay where they are.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, self._is_warm = function, False
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Any) -> Any:
        if not self._is_warm:
            self._is_warm = True
            return self._function(*inputs)
        if self._graph is None:
            self._inputs, graph = tree_map(torch.clone, inputs), torch.cuda.CUDAGraph()
            # Other threads, such as the one that reads the card's load, are not being recorded.
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*self._inputs)
            self._graph = graph
        for held, given in zip(tree_leaves(self._inputs), tree_leaves(inputs), strict=True):
            held.copy_(given)
        self._graph.replay()
        return tree_map(torch.clone, self._outputs)
