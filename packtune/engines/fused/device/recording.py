"""Records one CUDA graph, and gives back all that a failed recording has taken."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any

import torch

from packtune.errors import describe_error, is_out_of_memory

# In torch 2.11 and 2.12 the allocator of pinned memory keeps a pointer to such a graph for good.
_BROKEN: list[torch.cuda.CUDAGraph] = []


class NotRecorded(Exception):
    """A function could not be recorded. The message says why."""


def record(function: Callable[[], Any]) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Record a function's kernels without running them. Returns the graph and its outputs."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    stream, faults, has_begun = torch.cuda.current_stream(), [], False
    with contextlib.ExitStack() as undo:
        if gc.isenabled():  # Freeing another graph would break the recording.
            gc.disable()
            undo.callback(gc.enable)
        try:
            # Other threads, such as the one that reads the card's load, are not being recorded.
            with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
                has_begun = True
                try:
                    outputs = function()
                except Exception as error:
                    faults.append(_reason(error))  # Ending the recording would only hide it.
        except Exception as error:
            faults.append(_reason(error))
            outputs = None
            torch.cuda.set_stream(stream)  # torch has not switched back.
            if has_begun:
                _clear_up(graph, pool)
    if faults:
        release(graph)
        raise NotRecorded(faults[0])
    return graph, outputs


def release(graph: torch.cuda.CUDAGraph) -> None:
    """Free a graph and its memory now.

    That also frees cuBLAS's workspace, which may lie in this graph's pool and serve all later
    graphs. So release either the graph that was recorded last, or all.
    """
    graph.reset()
    torch.cuda.empty_cache()


def _reason(error: Exception) -> str:
    return "too little GPU memory" if is_out_of_memory(error) else describe_error(error)


def _clear_up(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Undo a recording whose end has failed, as it does after any call that CUDA forbids there.

    torch 2.11 to 2.13 release a graph's pool only if its recording has ended well.
    """
    device = torch.cuda.current_device()
    # Until 2.13 the allocator thinks that it still records, and so frees no cached memory at all.
    with contextlib.suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)
    # A recording that succeeds takes 2.11's random generator out of its recording mode. Releasing
    # it frees cuBLAS's workspace, which would keep the failed pool alive.
    blank, flag = torch.cuda.CUDAGraph(), torch.zeros(1, device=torch.cuda.current_stream().device)
    with torch.cuda.graph(blank, capture_error_mode="thread_local"):
        flag.zero_()
    blank.reset()
    _BROKEN.append(graph)
    graph.reset()
    with contextlib.suppress(RuntimeError):
        # Taking a share of the pool raises if torch has released it, as later versions do.
        torch._C._cuda_beginAllocateToPool(device, pool)
        torch._C._cuda_endAllocateToPool(device, pool)
        for _ in ("that share", "the graph's"):
            torch._C._cuda_releasePool(device, pool)
