"""Stands in for a GPU's graphs on a CPU, and counts what the host launches and waits for.

It is as strict as CUDA is. A recording leaves no trace, and may neither read a value nor take one
from the host. A replay runs the same operations on the same memory, and none of the Python that was
around them. It fails if that memory has been freed since. Pools and failed recordings follow
aten/src/ATen/cuda/CUDAGraph.cpp of each version.
"""

import contextlib
import itertools
from collections import Counter
from types import SimpleNamespace
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from packtune.engines.fused.device.transfers import Download

aten = torch.ops.aten
NO_KERNEL = {aten.empty, aten.empty_like, aten.new_empty, aten.empty_strided, aten._unsafe_view}
# The host must wait for these, to learn a value or a shape.
READS = {aten._local_scalar_dense, aten.nonzero, aten.masked_select, aten.equal, aten._unique2}
INDEXING = {aten.index, aten.index_put, aten.index_put_}
# By then, graphs that hand counters on to each other have all been recorded and checked.
FIRST_REPLAYS = 50
DEFAULT_STREAM = SimpleNamespace(device="cpu")


class Graph:
    """In the place of `torch.cuda.CUDAGraph`."""

    def __init__(self, card):
        self.card, self.kernels, self.undo = card, [], []
        self.pool, self.is_spoilt, self.has_ended, self.replays = None, False, False, 0
        self.own, self.borrowed = {}, {}

    def add(self, operation, args, kwargs, results):
        args, kwargs = tree_map_only(torch.Tensor, self._by_address, (args, kwargs))
        self.kernels.append((operation, args, kwargs, results))

    def keep(self, tensors):
        """Tensors that are made in a recording lie in its pool."""
        self.own |= {x.untyped_storage().data_ptr(): x for x in tensors if x is not None}

    def _by_address(self, tensor):
        """A graph does not keep alive what was made outside it."""
        storage = tensor.untyped_storage()
        if not tensor.numel() or (address := storage.data_ptr()) in self.own:
            return tensor
        self.borrowed[address] = StorageWeakRef(storage)
        memory = torch._C._construct_storage_from_data_pointer(
            address, tensor.device, storage.nbytes()
        )
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype).set_(memory, *layout)

    @torch.no_grad()
    def replay(self):
        self.card.require(self.has_ended and not self.card.recording, "no graph to replay now")
        assert not any(each.expired() for each in self.borrowed.values()), "it uses freed memory"
        self.card.replays += 1
        self.card.launches += 1
        self.replays += 1
        if self.card.only_counts and self.replays > 1 and self.card.replays > FIRST_REPLAYS:
            return
        with _disable_current_modes():
            for operation, args, kwargs, results in self.kernels:
                fresh = operation(*args, **kwargs)
                for held, new in zip(results, _listed(fresh), strict=False):
                    if held is not None:
                        held.copy_(new)

    def reset(self):
        if self.pool and (self.has_ended or self.card.version > (2, 13)):
            self.card.release_pool(0, self.pool)
            self.pool = None
        self.kernels, self.own, self.has_ended = [], {}, False


class Card(TorchDispatchMode):
    """Use it as `with Card().in_place() as card`. Outside a recording, it sees torch's operations
    only while it is `counting`, which is slow.

    `launches` are kernels, copies and replays. `largest_graph` is in kernels, and `pools` holds the
    number of users of each pool of memory. `version` is torch's. If it `only_counts`, it skips
    the arithmetic of later replays.
    """

    def __init__(self, version=(2, 13), only_counts=False):
        super().__init__()
        self.version, self.only_counts, self._is_counting = version, only_counts, False
        self.launches = self.replays = self.waits = self.allocations = self.largest_graph = 0
        self.recording, self.stream, self._uploaded = None, DEFAULT_STREAM, None
        self.pools, self.filling, self.generator_records = Counter(), set(), False
        self._pool_ids = itertools.count(1)

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operation.overloadpacket
        if kind in READS or (kind in INDEXING and _has_mask(args[1])):
            self._wait()
        if kind is aten.lift_fresh and args[0].dim():
            self._forbid("a copy from the host")
            self._uploaded = args[0]
            self.launches += self._is_counting
        elif kind is aten.lift_fresh and self.recording:
            self.recording.keep(args)  # A kernel takes a lone number by its value.
        if operation.is_view or kind is aten.lift_fresh:
            return operation(*args, **kwargs)
        written = tree_leaves(args[0]) if operation._schema.is_mutable else []
        written += tree_leaves(kwargs.get("out", []))
        is_upload = kind is aten.copy_ and args[1] is self._uploaded
        count = 0 if kind in NO_KERNEL or is_upload else _kernels(kind, args)
        return self.launch(operation, args, kwargs, written, count)

    def launch(self, operation, args, kwargs, written, count=1):
        """Run or record a call that changes the tensors `written`."""
        if graph := self.recording:
            graph.undo += [(each, each.clone()) for each in written]
        result = operation(*args, **kwargs)
        if not graph:
            self.launches += count * self._is_counting
        else:
            results = [] if written else [x if x is None else x.data for x in _listed(result)]
            if count:
                graph.add(operation, args, kwargs, results)
            graph.keep(results if count or operation is not aten._unsafe_view.default else [])
        self.allocations += not written
        return result

    @contextlib.contextmanager
    def with_triton(self):
        """Also see the kernels that Triton's interpreter runs, each as one launch."""
        from triton.runtime.interpreter import GridExecutor

        def interpret(*args, real=GridExecutor.__call__, **kwargs):
            with mock.patch.multiple(self, recording=None, _is_counting=False):
                real(*args, **kwargs)

        def launch(*args, **kwargs):
            with _disable_current_modes():
                self.launch(interpret, args, kwargs, list(filter(torch.is_tensor, args)))

        with mock.patch.object(GridExecutor, "__call__", launch):
            yield

    @contextlib.contextmanager
    def counting(self):
        self.launches = self.waits = 0
        with mock.patch.object(self, "_is_counting", True), self:
            yield

    @staticmethod
    def require(condition, message):
        if not condition:
            raise RuntimeError(message)

    def _forbid(self, what):
        if self.recording:
            self.recording.is_spoilt = True
            raise RuntimeError(f"operation not permitted when stream is capturing: {what}")

    def _wait(self):
        self._forbid("a wait for the GPU")
        self.waits += self._is_counting

    def _reading(self, real, copies, waits):
        def method(owner, *args, **kwargs):
            self._forbid("a copy to the host")
            self.launches += copies(args) * self._is_counting
            self.waits += waits * self._is_counting
            return real(owner, *args, **kwargs)

        return method

    def begin_filling(self, device, pool):
        self.require(self.pools.get(pool) != 0, "the pool has been released")
        self.pools[pool] += 1
        self.filling.add(pool)

    def end_filling(self, device, pool):
        self.require(pool in self.filling, "not currently recording to mempool_id")
        self.filling.remove(pool)

    def release_pool(self, device, pool):
        assert self.pools[pool] > 0, "that corrupts the allocator"
        self.pools[pool] -= 1

    @contextlib.contextmanager
    def _record(self, graph, pool=None, capture_error_mode="global"):
        self.require(not self.recording, "a recording is under way")
        graph.pool, self.stream = pool or next(self._pool_ids), SimpleNamespace(device="cpu")
        self.begin_filling(0, graph.pool)
        self.recording, self.generator_records = graph, self.version == (2, 11)
        try:
            with contextlib.nullcontext() if self._is_counting else self:
                yield
        finally:
            self.recording = None
            with _disable_current_modes():
                for tensor, before in reversed(graph.undo):
                    tensor.data.copy_(before)
            graph.undo = []
            if not graph.is_spoilt or self.version >= (2, 13):
                self.end_filling(0, graph.pool)
            self.require(not graph.is_spoilt, "operation failed due to a previous error")
            graph.has_ended, self.generator_records, self.stream = True, False, DEFAULT_STREAM
            self.largest_graph = max(self.largest_graph, len(graph.kernels))

    @contextlib.contextmanager
    def in_place(self):
        tensor = torch.Tensor
        patches = {
            torch.cuda: {
                "CUDAGraph": lambda: Graph(self),
                "graph": self._record,
                "graph_pool_handle": lambda: next(self._pool_ids),
                "current_device": lambda: 0,
                "current_stream": lambda: self.stream,
                "set_stream": lambda stream: setattr(self, "stream", stream),
                "memory_stats": lambda: {"allocation.all.allocated": self.allocations},
            },
            torch._C: {
                "_cuda_beginAllocateToPool": self.begin_filling,
                "_cuda_endAllocateToPool": self.end_filling,
                "_cuda_releasePool": self.release_pool,
            },
            tensor: {
                "cpu": self._reading(tensor.cpu, lambda _: 1, waits=1),
                "tolist": self._reading(tensor.tolist, lambda _: 1, waits=1),
                "numpy": self._reading(tensor.numpy, lambda _: 0, waits=0),
            },
            Download: {
                "__init__": self._reading(Download.__init__, len, waits=0),
                "wait": self._reading(Download.wait, lambda _: 0, waits=1),
            },
        }
        with contextlib.ExitStack() as scope:
            for owner, names in patches.items():
                for name, stand_in in names.items():
                    scope.enter_context(mock.patch.object(owner, name, stand_in, create=True))
            yield self


def _listed(result):
    return result if isinstance(result, list | tuple) else [result]


def _has_mask(indices):
    return any(each is not None and each.dtype == torch.bool for each in indices)


def _kernels(kind, args):
    """torch joins 64 tensors in one kernel at least, and copies a list in one if all are alike."""
    if kind in (aten.cat, aten.stack):
        return -(-len(args[0]) // 64)
    if kind is aten._foreach_copy_:
        pairs = list(zip(*args[:2], strict=True))
        are_alike = all(a.dtype == b.dtype == pairs[0][0].dtype for a, b in pairs)
        return 1 if are_alike and all(a.stride() == b.stride() for a, b in pairs) else len(pairs)
    return 1
