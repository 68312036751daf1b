"""Calls a function that is written for one run on all runs of a stack, in batched operators.

`torch.func.vmap` does that too, but there a run's bits depend on its place and on the stack's size,
and each call pays for the function's Python again. Here the function is traced once for each shape
of its inputs, and operators.py computes each step so that a run's bits are its own.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from packtune.engines.fused.nets.operators import Batched, batched
from packtune.engines.fused.nets.tracing import Argument, OfOneRun, Step, Trace, Untraceable, traced
from packtune.errors import describe_error

Values = list[Any]
"""The tensors of one replay, by their numbers in the trace."""


class _Instruction(NamedTuple):
    function: Batched
    reads: list[int]
    writes: list[int | None]
    frees: list[int]


def _leading_to(trace: Trace, ends: Iterable[int], known: set[int]) -> list[Step]:
    """The steps that lead to these tensors, from constants and from those that are `known`."""
    needed, steps = (set(ends) & trace.varying) - known, []
    for step in reversed(trace.steps):
        if needed.intersection(step.writes):
            steps.append(step)
            needed |= (set(step.reads) & trace.varying) - known
    return steps[::-1]


def _instructions(steps: list[Step], kept: Iterable[int]) -> list[_Instruction]:
    """Each frees the tensors that it is the last to read, so that their memory is used again."""
    needed, instructions = set(kept), []
    for step in reversed(steps):
        frees = list(set(step.reads) - needed)
        instructions.append(_Instruction(batched(step), step.reads, step.writes, frees))
        needed.update(step.reads)
    return instructions[::-1]


def _follow(instructions: list[_Instruction], values: Values) -> Values:
    for function, reads, writes, frees in instructions:
        result = function(*[values[each] for each in reads])
        if isinstance(result, Tensor):
            values[writes[0]] = result  # type: ignore[index]
        else:
            for number, each in zip(writes, result, strict=True):
                if number is not None:
                    values[number] = each
        for each in frees:
            values[each] = None
    return values


def _written(steps: list[Step]) -> set[int]:
    return {each for step in steps for each in step.writes if each is not None}


class Program:
    """A trace, ready to be replayed for any number of runs. Its first input is the weights.

    `unpack` takes the views of the weights, `forward` goes on to the outputs, and `backward` from
    what that has `kept` to the gradients.
    """

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        forward = _leading_to(trace, trace.outputs, set())
        known = _written(forward) | set(trace.inputs)
        backward = _leading_to(trace, trace.gradients, known)
        self.kept = sorted(known & {*trace.gradients, *(n for s in backward for n in s.reads)})
        of_weights, views, rest = {trace.inputs[0]}, [], []
        for step in forward:
            # A reshape may have to copy, and would then miss a later change of the weights.
            keeps_memory = step.op.is_view and step.tensors[0].is_contiguous()
            if keeps_memory and of_weights.issuperset(step.reads):
                of_weights |= _written([step])
                views.append(step)
            else:
                rest.append(step)
        self.kept_bytes = sum(trace.tensors[each].nbytes for each in set(self.kept) - of_weights)
        self._views = _instructions(views, range(len(trace.tensors)))
        self._forward = _instructions(rest, [*trace.outputs, *self.kept])
        self._backward = _instructions(backward, trace.gradients)
        used = {*trace.outputs, *trace.gradients}.union(*(s.reads for s in (*forward, *backward)))
        used -= trace.varying
        self._constants = [x.detach() if n in used else None for n, x in enumerate(trace.tensors)]
        trace.tensors, trace.steps = [], []

    def unpack(self, weights: Tensor) -> Values:
        values: Values = list(self._constants)
        values[self._trace.inputs[0]] = weights
        return _follow(self._views, values)

    def forward(self, unpacked: Values, others: Sequence[Tensor]) -> tuple[list[Tensor], Values]:
        values, runs = list(unpacked), len(unpacked[self._trace.inputs[0]])
        for number, each in zip(self._trace.inputs[1:], others, strict=True):
            values[number] = each
        return self._results(_follow(self._forward, values), self._trace.outputs, runs), values

    def backward(self, kept: Sequence[Tensor], slopes: Sequence[Tensor]) -> list[Tensor]:
        values: Values = list(self._constants)
        for number, each in zip([*self.kept, *self._trace.slopes], [*kept, *slopes], strict=True):
            values[number] = each
        _follow(self._backward, values)
        return self._results(values, self._trace.gradients, len(slopes[0]))

    def _results(self, values: Values, numbers: list[int], runs: int) -> list[Tensor]:
        varying = self._trace.varying
        return [
            (values[n] if n in varying else values[n].expand(runs, *values[n].shape)).contiguous()
            for n in numbers
        ]


class _Replayed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, weights: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        outputs, values = program.forward(program.unpack(weights.detach()), others)
        ctx.program = program
        ctx.save_for_backward(*(values[each] for each in program.kept))
        return tuple(each.detach() for each in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor | None, ...]:
        gradients = iter(ctx.program.backward(ctx.saved_tensors, slopes))
        return tuple(next(gradients) if each else None for each in ctx.needs_input_grad)


class _Joined(torch.autograd.Function):
    """`torch.stack`, but each run's gradient is a new tensor, and so is aligned."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        return torch.stack(tensors)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(_own_copy, gradient))


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def run_by_run(functions: Sequence[OfOneRun], *inputs: Tensor) -> list[Tensor]:
    """Call each run's function on its part of the inputs, and stack the results."""
    parts = zip(functions, *inputs, strict=True)
    results = [function(*map(_own_copy, own)) for function, *own in parts]
    return [_Joined.apply(*column) for column in zip(*results, strict=True)]


class Batch:
    """A function of one run's weights and further tensors, as a function of all runs'.

    Its methods raise Untraceable where the function does not always call the same operators.
    """

    def __init__(self, function: OfOneRun) -> None:
        self._function = function
        self._programs: dict[tuple[Any, ...], Program | str] = {}

    def program(self, *inputs: Tensor) -> Program:
        learns = torch.is_grad_enabled()
        key = tuple((x.shape[1:], x.dtype, x.device, learns and x.requires_grad) for x in inputs)
        if key not in self._programs:
            try:
                self._programs[key] = Program(traced(self._function, [Argument(*x) for x in key]))
            except Untraceable as error:
                self._programs[key] = str(error)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                self._programs[key] = f"tracing it raised {describe_error(error)}"
        if isinstance(program := self._programs[key], str):
            raise Untraceable(program)
        return program

    def __call__(self, weights: Tensor, *others: Tensor) -> Sequence[Tensor]:
        program = self.program(weights, *others)
        if torch.is_grad_enabled() and any(each.requires_grad for each in (weights, *others)):
            return _Replayed.apply(program, weights, *others)
        return program.forward(program.unpack(weights), others)[0]

    def bound(self, weights: Tensor) -> Callable[[Tensor], Sequence[Tensor]]:
        """The function of one more input, with the weights unpacked once for many calls."""
        ready: dict[tuple[Any, ...], tuple[Program, Values]] = {}

        def call(other: Tensor) -> Sequence[Tensor]:
            if weights.requires_grad or other.requires_grad:
                return self(weights, other)
            if (key := (other.shape, other.dtype)) not in ready:
                program = self.program(weights, other)
                ready[key] = program, program.unpack(weights)
            program, unpacked = ready[key]
            return program.forward(unpacked, (other,))[0]

        return call
