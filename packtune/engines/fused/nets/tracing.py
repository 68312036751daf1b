"""Records the torch operators that a function of one run calls, with those of its gradient.

The record is a straight line of operators that change no tensor in place. batching.py replays it
for all runs of a stack. `torch.fx` could record it too, but takes seconds to import.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten
OfOneRun = Callable[..., Sequence[Tensor]]
_TENSOR = object()  # Stands for a tensor among an operator's arguments.
_READS_VALUES = "it reads a tensor's value in Python, as `if x > 0`, `item()` or `numpy()` do"


class Untraceable(Exception):
    """The function does not always call the same operators. The message says why."""


class Argument(NamedTuple):
    """All that a trace may depend on of one run's input. Its values are not among that."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    needs_gradient: bool


def _filled(argument: Any, tensors: Iterator[Tensor]) -> Any:
    if isinstance(argument, list):
        return [next(tensors) if each is _TENSOR else each for each in argument]
    return next(tensors) if argument is _TENSOR else argument


@dataclass
class Step:
    """One call of an operator, with the tensors that it had while it was traced.

    `reads` and `writes` number the tensors among its arguments, and its results, in the trace.
    """

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: list[Tensor | None]
    reads: list[int]
    writes: list[int | None]
    varying: list[bool]
    """For each of `reads`, whether it differs between runs or calls. The others are constants."""

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in tree_leaves((self.args, self.kwargs)) if isinstance(each, Tensor)]

    def named(self) -> dict[str, Any]:
        """Every argument by its name, with the defaults filled in."""
        declared = self.op._schema.arguments
        given = dict(zip((each.name for each in declared), self.args, strict=False)) | self.kwargs
        return {each.name: given.get(each.name, each.default_value) for each in declared}

    def call(self, **changes: Any) -> Callable[..., Any]:
        """The operator as a function of its tensors alone, with these other arguments changed."""
        op, named = self.op, self.named() | changes
        names = [each.name for each in op._schema.arguments if not each.kwarg_only]
        args = [named[name] for name in names]
        kwargs = {name: named[name] for name in self.kwargs | changes if name not in names}
        places = [place for place, each in enumerate(args) if isinstance(each, Tensor)]
        if places == list(range(len(self.reads))):
            rest = args[len(places) :]
            return lambda *tensors: op(*tensors, *rest, **kwargs)
        blank = tree_map_only(Tensor, lambda _: _TENSOR, (args, kwargs))

        def filled(*tensors: Tensor) -> Any:
            given = iter(tensors)
            args = [_filled(each, given) for each in blank[0]]
            return op(*args, **{name: _filled(each, given) for name, each in blank[1].items()})

        return filled


@dataclass
class Trace:
    """`steps` lead from `inputs` to `outputs`, and from the outputs' `slopes` to `gradients`.

    All are numbers of `tensors`. `gradients` has one for each input that needs it.
    """

    tensors: list[Tensor] = field(default_factory=list)
    varying: set[int] = field(default_factory=set)
    steps: list[Step] = field(default_factory=list)
    inputs: list[int] = field(default_factory=list)
    outputs: list[int] = field(default_factory=list)
    slopes: list[int] = field(default_factory=list)
    gradients: list[int] = field(default_factory=list)


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


class _Recorder(TorchDispatchMode):
    """Knows a tensor by its place in memory, since autograd makes new objects for saved ones."""

    def __init__(self) -> None:
        super().__init__()
        self.trace = Trace()
        self._numbers: dict[tuple[Any, ...], int] = {}
        self._own_memory: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Keeps torch from importing its compiler, only to turn it off."""
        return False

    @staticmethod
    def _place(tensor: Tensor) -> tuple[Any, ...]:
        return _memory(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype

    def add(self, tensor: Tensor, varies: bool = True) -> int:
        number = self._numbers[self._place(tensor)] = len(self.trace.tensors)
        self.trace.tensors.append(tensor)
        if varies:
            self.trace.varying.add(number)
            self._own_memory.add(_memory(tensor))
        return number

    def number(self, tensor: Tensor) -> int:
        """The number of a tensor. One that no step has made is a constant of the function's."""
        if self._place(tensor) in self._numbers:
            return self._numbers[self._place(tensor)]
        if _memory(tensor) in self._own_memory:
            raise Untraceable("it changes a tensor outside torch's operators")
        return self.add(tensor, varies=False)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        reads = [self.number(each) for each in tensors]
        varying = [each in self.trace.varying for each in reads]
        self._check(op, tensors, varying)
        result = op(*args, **kwargs)
        results = list(result) if isinstance(result, tuple | list) else [result]
        if not any(isinstance(each, Tensor) for each in results):
            return result
        is_known = len(results) == 1 and self._place(results[0]) in self._numbers
        if op._schema.is_mutable or not is_known:
            name = op.overloadpacket.__name__
            varies = any(varying) and not (name.endswith("_like") or name.startswith("new_"))
            writes = [None if each is None else self.add(each, varies) for each in results]
            if not op.is_view:
                self._own_memory.update(_memory(each) for each in results if each is not None)
            self.trace.steps.append(Step(op, args, kwargs, results, reads, writes, varying))
        return result

    def _check(self, op: Any, tensors: list[Tensor], varying: list[bool]) -> None:
        name = op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise Untraceable(f"it draws random numbers ({name}), and not from the run's seed")
        if op._schema.is_mutable and _memory(tensors[0]) not in self._own_memory:
            raise Untraceable(f"it changes a tensor that outlives the call ({name})")
        if not any(varying):
            return
        if torch.Tag.data_dependent_output in op.tags:
            raise Untraceable(_READS_VALUES)
        if name.startswith("as_strided"):
            raise Untraceable(f"it depends on how a tensor lies in memory ({name})")
        pairs = zip(tensors[1:], varying[1:], strict=True)
        has_mask = any(varies and each.dtype == torch.bool for each, varies in pairs)
        if torch.Tag.dynamic_output_shape in op.tags and (has_mask or name != "index"):
            raise Untraceable(f"the shape of a tensor depends on its values ({name})")


def _layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """With the gain and shift apart, so that one call can normalise the rows of all runs."""
    result = torch.layer_norm(input, normalized_shape, eps=eps)
    result = result if weight is None else result * weight
    return result if bias is None else result + bias


def _one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Without torch's check of the largest value, which reads it in Python."""
    if num_classes < 0:
        raise Untraceable("one_hot has no num_classes, so its shape depends on the values")
    return (tensor[..., None] == torch.arange(num_classes, device=tensor.device)).long()


def _lstm(*args: Any) -> Any:
    """In plain operators: oneDNN's keeps what its gradient needs only while autograd is on."""
    onednn: Any = torch.backends.mkldnn
    was_enabled, onednn.enabled = onednn.enabled, False
    try:
        return torch.lstm(*args)
    finally:
        onednn.enabled = was_enabled


_REWRITTEN: dict[Any, Any] = {
    functional.layer_norm: _layer_norm,
    functional.one_hot: _one_hot,
    torch.lstm: _lstm,
}


class _Rewriter(TorchFunctionMode):
    """Replaces functions by forms that batch better. It also turns off torch's fused attention."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__):
            raise Untraceable(_READS_VALUES)
        return _REWRITTEN.get(func, func)(*args, **kwargs or {})


def traced(function: OfOneRun, arguments: Sequence[Argument]) -> Trace:
    """Record `function` on zeros of these shapes. Raises Untraceable."""
    with torch.inference_mode(False), torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
        # Else the gradient of a change to a view would be written in strides.
        with torch.autograd._force_original_view_tracking(True):
            trace = _with_gradients(function, arguments)
        changes_tensors = any(step.op._schema.is_mutable for step in trace.steps)
        return _without_changes(trace) if changes_tensors else trace


def _with_gradients(function: OfOneRun, arguments: Sequence[Argument]) -> Trace:
    recorder = _Recorder()
    trace = recorder.trace
    inputs = [
        torch.zeros(shape, dtype=dtype, device=device, requires_grad=needs_gradient)
        for shape, dtype, device, needs_gradient in arguments
    ]
    trace.inputs = [recorder.add(each) for each in inputs]
    with recorder, _Rewriter():
        outputs = function(*inputs)
    trace.outputs = [recorder.number(each) for each in outputs]
    if leaves := [each for each in inputs if each.requires_grad]:
        slopes = [each.new_zeros(each.shape) for each in outputs]
        trace.slopes = [recorder.add(each) for each in slopes]
        ends = [pair for pair in zip(outputs, slopes, strict=True) if pair[0].requires_grad]
        with recorder:
            gradients = torch.autograd.grad(
                [end for end, _ in ends], leaves, [each for _, each in ends], materialize_grads=True
            )
        trace.gradients = [recorder.number(each) for each in gradients]
    return trace


def _without_changes(trace: Trace) -> Trace:
    """Trace a trace again, with torch turning each change in place into a new tensor."""
    given = [*trace.inputs, *trace.slopes]

    def replay(*tensors: Tensor) -> list[Tensor]:
        values = {number: each.detach() for number, each in enumerate(trace.tensors)}
        values |= {number: each.clone() for number, each in zip(given, tensors, strict=True)}
        for step in trace.steps:
            result = step.call()(*(values[each] for each in step.reads))
            results = result if isinstance(result, tuple | list) else [result]
            values |= {n: x for n, x in zip(step.writes, results, strict=True) if n is not None}
        return [values[each] for each in (*trace.outputs, *trace.gradients)]

    recorder = _Recorder()
    tensors = [torch.zeros_like(trace.tensors[each]) for each in given]
    numbers, pure = [recorder.add(each) for each in tensors], recorder.trace
    with torch.no_grad(), recorder:
        results = [recorder.number(each) for each in torch.func.functionalize(replay)(*tensors)]
    pure.inputs, pure.slopes = numbers[: len(trace.inputs)], numbers[len(trace.inputs) :]
    pure.outputs, pure.gradients = results[: len(trace.outputs)], results[len(trace.outputs) :]
    return pure
