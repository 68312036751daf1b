"""Calls a loss that a user has written for one run, for all runs of a stack."""

import contextlib
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.algorithms.own_losses.batching import batched, copied, why_bits_differ
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.numbers import Numbers
from packtune.errors import error_and_place, is_out_of_memory, place_of_definition, suggestion
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.parameter import Role
from packtune.hyperparameters.subclassing import own_losses

Fields = Mapping[str, Callable[[], Tensor]]
"""A function for each field of a `batch`, which gives it for all runs: [runs, samples, ...]."""
USUAL = "usual_loss"
"""The field behind `super().loss(batch)`. It is [runs]."""
_SELF = "self."


class LossError(RuntimeError):
    """A user's loss cannot be trained with."""


class _Unread(BaseException):
    """A loss reads an input for the first time. Its own `except Exception` lets this pass."""


class Batch:
    """The argument of a user's loss: one run's minibatch."""

    def __init__(self, inputs: Mapping[str, Tensor], fields: Fields) -> None:
        self._inputs, self._offered = inputs, fields

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in self._inputs:
            return self._inputs[name]
        if name in self._offered:
            raise _Unread(name)
        raise AttributeError(f"batch has no '{name}' here; {suggestion(name, dir(self))}")

    def __dir__(self) -> list[str]:
        return [name for name in self._offered if name != USUAL]


class OwnLoss:
    """One method of a user's class, such as `extra_loss`, as a function of a whole stack.

    It computes only the fields and numbers that the method has been seen to read. All runs go
    through one `vmap` where that works and changes no bit, and otherwise one after another.
    """

    def __init__(self, params: StackableParams, method: str, setup: StackSetup) -> None:
        self._function, self._notes = getattr(type(params), method), setup.notes
        self._name = f"{method}{place_of_definition(self._function)}"
        self._device, self._self = setup.device, self._view_of(params)
        self._reads: set[str] = set()
        self._inputs: Mapping[str, Tensor] = {}
        # By the number of samples, on which the rounding depends.
        self._is_batched: dict[int, bool] = {}
        self._is_checked = False
        is_compiled = params.compile == "torch"
        self.of_stack = torch.compiler.disable(self._of_stack) if is_compiled else self._of_stack

    def _view_of(self, params: StackableParams) -> StackableParams:
        """The method's `self`: `params`, with the per-run numbers taken from `_inputs`."""

        def read(_: Any, name: str) -> Tensor:
            if name not in params.float_numbers():
                raise TypeError(f"{name} differs between runs and is no float, so no loss gets it")
            if _SELF + name not in self._inputs:
                raise _Unread(_SELF + name)
            return self._inputs[_SELF + name]

        view: Any = type(type(params).__name__, (type(params),), {})
        for name in params.declared:
            if params.role(name) == Role.NUMBER:
                setattr(view, name, property(functools.partial(read, name=name)))
        return view(vars(params))

    def _of_stack(self, make: Callable[[], Fields], numbers: Numbers, anchor: Tensor) -> Tensor:
        """Each run's loss, as [runs]. `anchor` is any [runs, samples] that has a gradient."""
        while True:
            # Made anew and in one order, since that is the order in which gradients are summed.
            fields = make()
            inputs = {name: each() for name, each in fields.items() if name in self._reads}
            for name in self._reads - fields.keys():
                inputs[name] = getattr(numbers, name.removeprefix(_SELF))[:, 0]
            try:
                losses = self._losses(inputs or {"": anchor.detach()}, fields, *anchor.shape)
            except _Unread as unread:
                self._reads.add(unread.args[0])
                continue
            finally:
                self._inputs = {}
            return losses if losses.requires_grad else losses + 0 * anchor[:, 0]

    def _losses(self, inputs: dict[str, Tensor], fields: Fields, runs: int, samples: int) -> Tensor:
        of_run, tensors = functools.partial(self._of_run, [*inputs], fields), [*inputs.values()]
        if not self._is_checked:
            self._check(of_run, tensors)
        if runs == 1 and self._device.type == "cpu":
            return self._in_turn(of_run, tensors)
        if samples not in self._is_batched:
            reason = self._why_unbatched(of_run, tensors)
            note = f"{self._name} was called run by run, which is slower: {reason}"
            self._notes += [note] if reason and note not in self._notes else []
            self._is_batched[samples] = not reason
        if self._is_batched[samples]:
            # If it fails now, as when one run has diverged, the calls in turn find out why.
            with contextlib.suppress(Exception):
                return batched(of_run, tensors)
        return self._in_turn(of_run, tensors)

    def _of_run(self, names: Sequence[str], fields: Fields, *tensors: Tensor) -> Tensor:
        self._inputs = dict(zip(names, tensors, strict=True))
        loss = self._function(self._self, Batch(self._inputs, fields))
        if isinstance(loss, int | float):
            return torch.full((), float(loss), device=self._device)
        if not isinstance(loss, Tensor):
            raise LossError(f"{self._name} must return a scalar tensor, and returned {loss!r:.60}")
        if loss.numel() != 1:
            raise LossError(
                f"{self._name} must return a scalar, and returned the shape {list(loss.shape)}; "
                "end it with .mean()"
            )
        return (loss.reshape(()) if loss.dim() else loss).float()

    def _in_turn(self, of_run: Callable[..., Tensor], tensors: Sequence[Tensor]) -> Tensor:
        losses, before = [], torch.get_rng_state()
        for rows in zip(*(each.unbind() for each in tensors), strict=True):
            try:
                losses.append(of_run(*map(copied, rows)))
            except LossError:
                raise
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                if not any(_has_diverged(each) for each in rows):
                    raise LossError(f"{self._name} raised {error_and_place(error)}") from error
                losses.append(torch.full((), torch.nan, device=self._device))
        if not torch.equal(before, torch.get_rng_state()):
            raise self._draws("torch")
        return torch.stack(losses)

    def _check(self, of_run: Callable[..., Tensor], tensors: Sequence[Tensor]) -> None:
        """Raise LossError for what would otherwise pass unseen. A loss may be a plain 0."""
        before = _global_streams()
        loss = self._in_turn(of_run, [each[:1] for each in tensors])
        for library, state in _global_streams().items():
            if state != before[library]:
                raise self._draws(library)
        if not (loss.requires_grad or loss.is_meta) and loss.nan_to_num().item():
            raise LossError(
                f"{self._name} has no gradient, so it would change nothing: build it in torch from "
                "the net's outputs, such as batch.logits, without .item(), .detach() or numpy"
            )
        self._is_checked = True

    def _draws(self, library: str) -> LossError:
        return LossError(
            f"{self._name} draws from {library}'s global random numbers, so a run would depend on "
            "its stack and not repeat"
        )

    def _why_unbatched(
        self, of_run: Callable[..., Tensor], tensors: Sequence[Tensor]
    ) -> str | None:
        try:
            # This also loads the rules that `batched` needs.
            torch.func.vmap(of_run)(*map(copied, tensors))
            if self._device.type != "cpu":
                return None  # A GPU's stack keeps one size, so a batch always rounds alike.
            at_once, in_turn = (functools.partial(way, of_run) for way in (batched, self._in_turn))
            return why_bits_differ(at_once, in_turn, tensors)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            if "randomness" in str(error):
                raise self._draws("torch") from error
            if "data-dependent control flow" in str(error) or ".item()" in str(error):
                return "it has an `if` on a tensor or a number, or .item(); torch.where has neither"
            return f"torch.func.vmap raised {error_and_place(error):.300}"


def _has_diverged(tensor: Tensor) -> bool:
    """A number may be infinite, as a limit that is off."""
    is_bad = ~tensor.isfinite() if tensor.requires_grad else tensor.isnan()
    return not tensor.is_meta and bool(is_bad.any())


def _global_streams() -> dict[str, Any]:
    _, key, *place = np.random.get_state()
    return {"numpy": (np.asarray(key).tobytes(), place), "Python": random.getstate()}


class OwnLosses:
    """A user's changes to one loss: the method `name`, which replaces it, and `extra_NAME`."""

    def __init__(self, params: StackableParams, name: str, setup: StackSetup) -> None:
        written, extra = own_losses(type(params)), f"extra_{name}"
        self.whole = OwnLoss(params, name, setup) if name in written else None
        self.extra = OwnLoss(params, extra, setup) if extra in written else None
        self.statistics = (extra,) if self.extra else ()

    def __bool__(self) -> bool:
        return bool(self.whole or self.extra)

    def means(self, terms: Sequence[Tensor], fields: Fields, numbers: Numbers) -> list[Tensor]:
        """The means of `terms` [runs, samples], with the first, the usual loss, changed.

        Any extra term follows them.
        """
        loss, *others = (each.mean(dim=1) for each in terms)
        if not self:
            return [loss, *others]
        fields = {name: functools.partial(_through_copy, each) for name, each in fields.items()}
        fields = {**fields, USUAL: loss.clone}
        arguments = (lambda: fields), numbers, terms[0]
        if self.whole:
            loss = self.whole.of_stack(*arguments)
        if not self.extra:
            return [loss, *others]
        extra = self.extra.of_stack(*arguments)
        return [loss + extra, *others, extra]


def _through_copy(make: Callable[[], Tensor]) -> Tensor:
    """A field whose gradient is copied to one layout, since the net's products round by that."""
    field = make()
    return field.narrow(0, 0, len(field)) if field.requires_grad else field
