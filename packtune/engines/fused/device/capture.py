"""CUDA graphs: a function's kernels are recorded once, and then launched as one."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from packtune.engines.fused.device.held import Held, cloned, copy_all
from packtune.engines.fused.device.recording import NotRecorded, record, release

MOST_KERNELS = 10_000
"""The most that one graph holds. The driver keeps each in memory that no cap of torch's covers."""
PIECE_STEPS = 32
"""The most steps of a rollout, or of a loop over one, that a graph takes at a time."""


class CapturedGraph:
    """Calls a function of tensors as a CUDA graph. Its shapes and control flow must never change.

    The first call runs as usual, on the tensors that the graph will read, so that compiling and the
    libraries' lazy allocations are over. The second also runs as usual, and is then recorded and
    replayed. Unless that gives the same bits, the function stays eager and `notes` says why.

    The function may change the tensors of the tree `state` in place. They must stay at the same
    addresses. Whatever else it writes, it must be harmless to write twice.
    """

    kernels = 0
    """About how many the first call launched."""
    is_preparing = False
    """Whether one of the first two calls is under way."""

    def __init__(
        self, function: Callable[..., Any], state: Any, what: str, notes: list[str]
    ) -> None:
        self._function, self._state, self._what, self._notes = function, state, what, notes
        self._inputs: tuple[Any, ...] | None = None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._outputs: Any = None
        self._stays_eager = False

    def __call__(self, *inputs: Any) -> Any:
        if self._stays_eager:
            return self._function(*inputs)
        if inputs and self._inputs:
            copy_all(inputs, into=self._inputs)
        if self._graph is not None:
            self._graph.replay()
            return None if self._outputs is None else cloned(self._outputs)
        self.is_preparing = True
        try:
            is_first = self._inputs is None
            return self._call_and_count(inputs) if is_first else self._call_and_record()
        finally:
            self.is_preparing = False

    def _call_and_count(self, inputs: tuple[Any, ...]) -> Any:
        self._inputs = cloned(inputs)
        before = _allocations()
        outputs = self._function(*self._inputs)
        self.kernels = _allocations() - before
        return cloned(outputs)

    def _call_and_record(self) -> Any:
        call = functools.partial(self._function, *self._inputs or ())
        if self.kernels > MOST_KERNELS:
            self._give_up(f"it has about {self.kernels:,} kernels, too many for the memory cap")
            return call()
        before = cloned(self._state)
        with _noting_waits(tree_leaves((self._inputs, before))[0].is_cuda) as waits:
            outputs = cloned(call())
        if waits:
            self._give_up("it makes the host wait for the GPU")
            return outputs
        after = cloned(self._state)
        copy_all(before, into=self._state)
        del before
        try:
            self._graph, self._outputs = record(call)
            self._graph.replay()
            if not _are_equal((outputs, after), (self._outputs, self._state)):
                self._give_up(
                    "a replay gives other results, as when it keeps state or draws in Python"
                )
        except NotRecorded as fault:
            self._give_up(str(fault))
        copy_all(after, into=self._state)
        return outputs

    def _give_up(self, fault: str) -> None:
        self.close()
        note = f"{self._what} ran without a CUDA graph, which is slower: {fault}"
        self._notes += [] if note in self._notes else [note]

    def close(self) -> None:
        """Free its memory, as `release` does. It runs as usual from now on."""
        graph, self._graph, self._inputs, self._outputs = self._graph, None, None, None
        self._stays_eager = True
        if graph is not None:
            release(graph)


class Graphs:
    """The CUDA graphs of one stack. `notes` gets the reason for each that cannot be recorded."""

    def __init__(self, enabled: bool, notes: list[str]) -> None:
        self.enabled, self._notes = enabled, notes
        self.captured: dict[tuple[str, object], CapturedGraph] = {}
        self._held: dict[Hashable, Held] = {}

    @property
    def records(self) -> bool:
        """Whether `of` gives a graph. Within another graph's function it does not."""
        return self.enabled and not any(each.is_preparing for each in self.captured.values())

    def of(
        self, function: Callable[..., Any], state: Any, what: str, variant: object = None
    ) -> Callable[..., Any]:
        """The graph of the first `function` with this `what` and `variant`, if it `records`."""
        if not self.records:
            return function
        if (what, variant) not in self.captured:
            self.captured[what, variant] = CapturedGraph(function, state, what, self._notes)
        return self.captured[what, variant]

    def held(self, owner: Hashable) -> Held:
        """A place for the tensors that some of its graphs read, which ends with them."""
        return self._held.setdefault(owner, Held())

    def close(self) -> None:
        for graph in self.captured.values():
            # After some errors of CUDA's, every call fails. The process then ends anyway.
            with contextlib.suppress(RuntimeError):
                graph.close()
        for held in self._held.values():
            held.trees.clear()
        self.captured.clear()


def _allocations() -> int:
    """How many tensors the GPU has been asked for so far. Nearly every kernel makes one."""
    return torch.cuda.memory_stats().get("allocation.all.allocated", 0)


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


def _are_equal(first: Any, second: Any) -> bool:
    """Compare two trees of tensors. NaN equals NaN, since a diverged run has it in both."""
    pairs = zip(*map(tree_leaves, (first, second)), strict=True)
    tensors = (pair for pair in pairs if isinstance(pair[0], Tensor))
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in tensors)
