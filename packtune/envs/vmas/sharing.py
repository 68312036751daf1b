"""Tries whether runs can share one simulator of a VMAS scenario, and each keep its own bits."""

import linecache
import pickle
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from packtune.envs.failures import EnvMistake
from packtune.envs.vmas.rows import (
    BLOCK,
    PROBED,
    Dealer,
    Name,
    RowSimulator,
    dotted,
    fields_of,
    first_difference,
    parts_of,
    python_values,
    settled,
)
from packtune.envs.vmas.simulator import Build, Generators
from packtune.errors import describe_error

_NEIGHBOURS, _STEPS, _RESETS = 2 * BLOCK, 6, 8
_DRAWS = re.compile("rand|uniform|normal_?$|bernoulli|multinomial|exponential|poisson|dropout")
_READS = re.compile(
    "__(bool|int|float|index|array|iter)__|item|tolist|numpy|nonzero|argwhere|equal"
)
_TORCH, _OURS = (str(Path(file).parent) for file in (torch.__file__, __file__))
# These check actions, and skip pairs of bodies that are apart in all envs.
_VMAS_ITSELF = re.compile(r"vmas.simulator.(core|environment.environment)\.py$")


def why_not_shared(build: Build) -> str | None:
    """Why each run needs a simulator of its own, as a clause. None if it does not."""
    try:
        return next(_faults(build), None)
    except EnvMistake as mistake:
        return str(mistake)
    except Exception as error:
        return f"its envs' states cannot be told apart ({describe_error(error)})"


def _faults(build: Build) -> Iterator[str]:
    """Play a simulator as VMAS does. A larger one must give the same from rows, among others."""
    fields = fields_of(env := settled(build, PROBED))
    plain, constants, generators = RowSimulator(env, fields), _constants(env), Generators(1)
    blank, actions = plain.read(), _random_actions(plain)
    with generators.in_use():
        plain.reader.reset()
    yield from _changes("a reset", constants, env)
    first, played = plain.read(), []
    for each in actions:
        before = pickle.dumps(generators.states[1:])
        with generators.in_use(), _Watch() as watch:
            played.append(plain.reader.step(each[_NEIGHBOURS:]))
        if before != pickle.dumps(generators.states[1:]):  # The watch sees only torch's draws.
            yield "a step draws random numbers"
        yield from watch.found
        yield from _changes("a step", constants, env)
    last = plain.read()

    shared = RowSimulator(settled(build, _NEIGHBOURS + PROBED), fields)
    if name := first_difference(constants, _constants(shared.env)):
        yield f"{name} depends on the number of envs"
    rows = torch.cat([last[:_NEIGHBOURS], first])
    shared.step(rows, actions[-1])  # Any state that is not in the rows now differs.
    for each, expected in zip(actions, played, strict=True):
        rows, step = shared.step(rows, each)
        if not all(_are_same(a[_NEIGHBOURS:], b) for a, b in zip(step, expected, strict=True)):
            yield "an env's step depends on other envs, or on more than tensors"
    yield from _reset_faults(plain, constants, blank)


def _reset_faults(plain: RowSimulator, constants: dict[Name, Any], blank: Tensor) -> Iterator[str]:
    """A dealt start must be what VMAS's reset, of all envs or of one, makes of a played env."""
    played = plain.read()
    names = [dotted(field.name) for field in plain.fields for _ in range(field.words)]

    def after_reset(rows: Tensor, index: int | None) -> tuple[Tensor, Tensor]:
        plain.write(rows)
        with Generators(2).in_use():
            seen = plain.env.reset() if index is None else plain.env.reset_at(index)
        if fault := next(_changes("a reset", constants, plain.env), None):
            raise EnvMistake(fault)
        return plain.read(), plain.reader.joined(seen)

    def differences(first: Tensor, second: Tensor) -> Iterator[str]:
        for column in (first != second).any(dim=0).nonzero().ravel().tolist():
            yield f"{names[column]} depends on the episode before"

    plain.write(blank)
    dealer = Dealer(plain)
    for seed in range(3, 3 + _RESETS):
        dealer.deal(seed)
        yield from _changes("a reset", constants, plain.env)
    starts, (rows, seen) = dealer.deal(2), after_reset(played, None)
    yield from differences(torch.where(dealer.is_dealt, starts.rows, played), rows)
    if not _are_same(starts.observations, seen):
        yield "an episode's first observation depends on the episode before"
    played, _ = after_reset(played, 0)  # A count of such resets now differs too.
    (fresh, _), (rows, _) = after_reset(starts.rows, 0), after_reset(played, 0)
    yield from differences(torch.where(dealer.is_dealt, fresh, played)[:1], rows[:1])


def _constants(env: Any) -> dict[Name, Any]:
    """All that an env holds beside its rows, in a form that is the same for any number of envs."""
    found = {
        name: "envs" if x == repr(env.num_envs) else x for name, x in python_values(env).items()
    }
    for name, _, value in parts_of(env):
        if isinstance(value, Tensor):
            is_field = value.shape[:1] == (env.num_envs,)
            found[name] = value.dtype, value.shape[1:] if is_field else repr(value.tolist())
    return found


def _changes(call: str, constants: dict[Name, Any], env: Any) -> Iterator[str]:
    if name := first_difference(constants, _constants(env)):
        yield f"{call} changes {name}, which is one value for all envs"


def _random_actions(simulator: RowSimulator) -> Tensor:
    """Actions for each step of the trial, [steps, envs, entries]."""
    with Generators().in_use():
        drawn = [simulator.env.get_random_actions() for _ in range(2 * _STEPS)]
    flat = [torch.column_stack(each).float() for each in drawn]
    return torch.cat(flat).unflatten(0, (_STEPS, -1))[:, : _NEIGHBOURS + PROBED]


def _are_same(first: Tensor, second: Tensor) -> bool:
    return bool(((first == second) | (first.isnan() & second.isnan())).all())


class _Watch(TorchFunctionMode):
    """Finds where a scenario's code could act otherwise in a step than it does in the trial's.

    Unless Python reads a tensor's values, each step makes the same calls.
    """

    def __init__(self) -> None:
        super().__init__()
        self.found: list[str] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        if _DRAWS.search(name):
            # Several scenarios add a noise whose default size is 0.
            if not (name == "uniform_" and len(args) == 3 and args[1] == args[2]):
                self.found.append("a step draws random numbers")
        elif _READS.fullmatch(name) or (name == "where" and len(args) == 1 and not kwargs):
            self._note("reads a tensor's values")
        elif name != "__getitem__" and _spans_envs(args[:1]) and _spans_envs(result) is False:
            self._note("joins the values of all envs")
        return result

    def _note(self, what: str) -> None:
        frame: Any = sys._getframe(2)
        while frame.f_code.co_filename.startswith(_TORCH):
            frame = frame.f_back
        file = frame.f_code.co_filename
        only_checks = linecache.getline(file, frame.f_lineno).lstrip().startswith("assert ")
        if not (only_checks or file.startswith(_OURS) or _VMAS_ITSELF.search(file)):
            self.found.append(f"a step {what} ({Path(file).name}:{frame.f_lineno})")


def _spans_envs(values: Any) -> bool | None:
    """Whether these tensors have a part for each env. None if there are no tensors."""
    sizes = [each.numel() for each in tree_leaves(values) if isinstance(each, Tensor)]
    return any(size % PROBED == 0 for size in sizes) if sizes else None
