"""CUDA graphs: a function's kernels are recorded once, and then launched as one."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from packtune.engines.fused.state import Tensors
from packtune.errors import describe_error, is_out_of_memory


class CapturedGraph:
    """Calls a function of tensors as a CUDA graph. Its shapes and control flow must never change.

    The first call runs as usual, on the tensors that the graph will read, so that compiling and the
    libraries' lazy allocations are over. The second also runs as usual, and is then recorded and
    replayed. Unless that gives the same bits, the function stays eager and `notes` says why.

    The function may change `state` in place. Its tensors must stay at the same addresses.
    """

    def __init__(
        self, function: Callable[..., Any], state: Tensors, what: str, notes: list[str]
    ) -> None:
        self._function, self._state, self._what, self._notes = function, state, what, notes
        self._inputs: tuple[Any, ...] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None
        self._stays_eager = False

    def __call__(self, *inputs: Any) -> Any:
        if self._stays_eager:
            return self._function(*inputs)
        if self._inputs is None:
            self._inputs = held = _cloned(inputs)
            return _cloned(self._function(*held))
        _copy(inputs, into=self._inputs)
        if self._graph is None:
            return self._call_and_record(self._inputs)
        self._graph.replay()
        return _cloned(self._outputs)

    def _call_and_record(self, inputs: tuple[Any, ...]) -> Any:
        before = _cloned(self._state)
        with _noting_waits(tree_leaves(inputs)[0].is_cuda) as waits:
            outputs = _cloned(self._function(*inputs))
        after = _cloned(self._state)
        _copy(before, into=self._state)
        fault = "it makes the host wait for the GPU" if waits else self._record(inputs)
        if not fault and not _are_equal((outputs, after), (self._outputs, self._state)):
            fault = "a replay gives other results, as when it keeps state or draws in Python"
        _copy(after, into=self._state)
        if fault:
            self._stays_eager, self._graph, self._inputs, self._outputs = True, None, None, None
            self._notes.append(f"{self._what} ran without a CUDA graph, which is slower: {fault}")
        return outputs

    def _record(self, inputs: tuple[Any, ...]) -> str | None:
        """Record the graph and replay it once. Returns what went wrong, if anything."""
        gc.collect()  # Freeing an earlier trial's graph would break the recording.
        self._graph = torch.cuda.CUDAGraph()
        # A recording that fails does not switch back to the stream on which it began.
        stream = torch.cuda.current_stream() if tree_leaves(inputs)[0].is_cuda else None
        try:
            # Other threads, such as the one that reads the card's load, are not being recorded.
            with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
                self._outputs = self._function(*inputs)
        except Exception as error:
            if stream is not None:
                torch.cuda.set_stream(stream)
            return "too little GPU memory" if is_out_of_memory(error) else describe_error(error)
        self._graph.replay()
        return None


class Graphs:
    """The CUDA graphs of one stack. `notes` gets the reason for each that cannot be recorded."""

    def __init__(self, enabled: bool, notes: list[str]) -> None:
        self.enabled, self._notes = enabled, notes
        self.captured: dict[tuple[str, object], CapturedGraph] = {}

    def of(
        self, function: Callable[..., Any], state: Tensors, what: str, variant: object = None
    ) -> Callable[..., Any]:
        """The graph of the first `function` given with this `what` and `variant`, if `enabled`."""
        if self.enabled and (what, variant) not in self.captured:
            self.captured[what, variant] = CapturedGraph(function, state, what, self._notes)
        return self.captured.get((what, variant), function)


@contextlib.contextmanager
def _noting_waits(on_gpu: bool) -> Iterator[list[str]]:
    """Collects torch's warnings of calls that wait for the GPU, which no graph can hold."""
    waits: list[str] = []
    show = warnings.showwarning

    def note(message: Any, *place: Any, **more: Any) -> None:
        if "called a synchronizing" in str(message):
            waits.append(str(message))
        elif "debug mode" not in str(message):
            show(message, *place, **more)

    with warnings.catch_warnings(), contextlib.ExitStack() as undo:
        warnings.filterwarnings("always", "called a synchronizing")
        warnings.showwarning = note
        if on_gpu:
            torch.cuda.set_sync_debug_mode("warn")
            undo.callback(torch.cuda.set_sync_debug_mode, "default")
        yield waits


def _cloned(tensors: Any) -> Any:
    return tree_map(torch.clone, tensors)


def _copy(tensors: Any, into: Any) -> None:
    for target, source in zip(tree_leaves(into), tree_leaves(tensors), strict=True):
        target.copy_(source)


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two trees of tensors. NaN equals NaN, since a diverged run has it in both."""
    pairs: Iterator[tuple[Tensor, Tensor]] = zip(*map(tree_leaves, (first, second)), strict=True)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)
