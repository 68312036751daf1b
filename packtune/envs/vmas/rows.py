"""Treats a VMAS env as a pure function of a table, which has a row with each env's whole state.

A row holds that env's part of every tensor in the simulator whose first axis is the envs. So one
simulator can step the rows of many runs, and an env is reset by overwriting its row. That is right
only for a scenario that passes the trial in sharing.py.
"""

import enum
import functools
import types
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from packtune.envs.failures import EnvMistake
from packtune.envs.vmas.simulator import Build, Generators, built
from packtune.envs.vmas.steps import StepReader, VmasStep
from packtune.search_spaces.schema.metrics import Metric

Name = tuple[str | int, ...]
"""The way from the env to one of its parts. A key that is no text is given by its position."""
BLOCK = 32
"""A CPU rounds some functions differently in the last values of a tensor, unless their number is a
multiple of this."""
PROBED = 3 * BLOCK
"""The number of envs in a simulator that is only looked at. Few other axes have this length."""
_CODE = type, types.ModuleType, types.FunctionType, types.MethodType, functools.partial
_VALUES = type(None), int, float, str, enum.Enum, np.generic


def _contents(value: Any) -> Any:
    return value if isinstance(value, dict | list | tuple | deque) else vars(value)


def parts_of(env: Any) -> Iterator[tuple[Name, tuple[Any, ...], Any]]:
    """Each value within an env, with its name and the keys that lead to it.

    An object that has been met before is given as its first name. The world comes first, so that a
    body's name does not change with what else refers to it.
    """
    met: dict[int, Name] = {id(env): (), id(env.world): ("world",)}
    roots: list[Any] = [((), (), env), (("world",), ("world",), env.world)]
    waiting: deque[tuple[Name, tuple[Any, ...], Any]] = deque()
    while waiting or roots:
        name, keys, holder = waiting.popleft() if waiting else roots.pop()
        contents = _contents(holder)
        items = contents.items() if isinstance(contents, dict) else enumerate(contents)
        for position, (key, value) in enumerate(items):
            place = (*name, key if isinstance(key, str) else position), (*keys, key)
            is_container = isinstance(value, dict | list | tuple | deque)
            if isinstance(value, (*_VALUES, Tensor, np.ndarray)):
                yield *place, value
            elif isinstance(value, _CODE) or not (is_container or hasattr(value, "__dict__")):
                yield *place, len(value) if isinstance(value, set) else type(value).__name__
            elif id(value) in met and not isinstance(value, tuple):
                yield *place, met[id(value)]
            else:
                met[id(value)] = place[0]
                waiting.append((*place, value))


class Field(NamedTuple):
    """A tensor with a part for each env, which has this `shape`."""

    name: Name
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def words(self) -> int:
        """Its columns in a row, which are int32. A narrower value has one to itself."""
        return int(np.prod(self.shape)) * max(self.dtype.itemsize // 4, 1)


def settled(build: Build, count: int) -> Any:
    """A new env that has taken a step, since many of its tensors exist only then."""
    env = built(build, count)
    _widen_collision_test(env.world)
    reader = StepReader(env)
    with Generators().in_use(env.device):
        reader.step(torch.zeros(count, sum(reader.action_sizes), device=env.device))
    return env


def _widen_collision_test(world: Any) -> None:
    """VMAS skips a pair of bodies unless they touch in some env, but they repel a little before.

    So one env's forces would depend on the others. With a margin, all that it skips are 0.
    """
    from vmas.simulator.core import World
    from vmas.simulator.utils import LINE_MIN_DIST

    def collides(first: Any, second: Any) -> bool:
        can_move = first.movable or first.rotatable or second.movable or second.rotatable
        if first is second or not (can_move and first.collides(second) and second.collides(first)):
            return False
        reach = first.shape.circumscribed_radius() + second.shape.circumscribed_radius()
        apart = torch.linalg.vector_norm(first.state.pos - second.state.pos, dim=-1)
        return bool((apart <= reach + 2 * LINE_MIN_DIST).any())

    if type(world).collides is World.collides:
        world.collides = collides


def fields_of(env: Any) -> list[Field]:
    """The state of an env that has `PROBED` envs."""
    return [
        Field(name, tuple(value.shape[1:]), value.dtype)
        for name, _, value in parts_of(env)
        if isinstance(value, Tensor) and value.shape[:1] == (env.num_envs,)
    ]


class RowSimulator:
    """A `settled` env, whose state is read from and written to rows [envs, words]."""

    def __init__(self, env: Any, fields: Sequence[Field], metrics: Sequence[Metric] = ()) -> None:
        self.env, self.reader, self.fields = env, StepReader(env, metrics), fields
        keys = {name: each for name, each, _ in parts_of(env)}
        self._keys, self._words = [keys[f.name] for f in fields], [f.words for f in fields]
        self._generators = Generators()

    def _holders(self) -> Iterator[tuple[Any, Any]]:
        """Looked up each time, since a step may replace a whole dict."""
        for *way, last in self._keys:
            holder = self.env
            for key in way:
                holder = _contents(holder)[key]
            yield _contents(holder), last

    def tensors(self) -> list[Tensor]:
        return [holder[key] for holder, key in self._holders()]

    def read(self) -> Tensor:
        parts = []
        for tensor, field in zip(self.tensors(), self.fields, strict=True):
            if tensor.dtype != field.dtype:
                raise EnvMistake(f"{dotted(field.name)} has changed its dtype to {tensor.dtype}")
            flat = tensor.reshape(-1)
            flat = flat.int() if field.dtype.itemsize < 4 else flat.contiguous().view(torch.int32)
            parts.append(flat.view(self.env.num_envs, field.words))
        return torch.cat(parts, dim=1)

    def write(self, rows: Tensor) -> None:
        parts = [rows.new_empty(len(rows), words) for words in self._words]
        torch.split_with_sizes_copy(rows, self._words, dim=1, out=parts)
        for (holder, key), part, field in zip(self._holders(), parts, self.fields, strict=True):
            values = part.to(field.dtype) if field.dtype.itemsize < 4 else part.view(field.dtype)
            holder[key] = values.view(len(rows), *field.shape)

    def step(self, rows: Tensor, actions: Tensor) -> tuple[Tensor, VmasStep]:
        """The next rows, and the step that leads to them."""
        self.write(rows)
        with self._generators.in_use():
            step = self.reader.step(actions)
        return self.read(), step


class Starts(NamedTuple):
    """The first state and observation of a new episode, for each env."""

    rows: Tensor
    observations: Tensor


class Dealer:
    """Deals `Starts` for all of a run's envs at once, from a seed alone.

    VMAS takes about as long to reset one env as all. `is_dealt` [words] marks the columns that a
    reset writes. An env keeps the others from one episode to the next.
    """

    def __init__(self, simulator: RowSimulator) -> None:
        self._simulator, self._blank = simulator, simulator.read()
        simulator.write(self._blank)
        before = [(each, each._version) for each in simulator.tensors()]
        self._constants = python_values(simulator.env)
        self._reset(0)
        is_written = [
            now is not tensor or now._version != version
            for now, (tensor, version) in zip(simulator.tensors(), before, strict=True)
        ]
        columns = np.repeat(is_written, [field.words for field in simulator.fields])
        self.is_dealt = torch.tensor(columns, device=self._blank.device)

    def _reset(self, seed: int) -> Tensor:
        with Generators(seed).in_use(self._blank.device):
            return self._simulator.reader.reset()

    def deal(self, seed: int) -> Starts:
        self._simulator.write(self._blank)
        observations = self._reset(seed)
        if name := first_difference(self._constants, python_values(self._simulator.env)):
            raise EnvMistake(f"a reset changes {name}, which is one value for all envs")
        return Starts(self._simulator.read(), observations)


def python_values(env: Any) -> dict[Name, Any]:
    """All within an env that is no tensor, in a form that can be compared."""
    return {
        name: value.tobytes() if isinstance(value, np.ndarray) else repr(value)
        for name, _, value in parts_of(env)
        if not isinstance(value, Tensor)
    }


def first_difference(first: dict[Name, Any], second: dict[Name, Any]) -> str | None:
    if first == second:
        return None
    return dotted(next(name for name in first | second if first.get(name) != second.get(name)))


def dotted(name: Name) -> str:
    return ".".join(map(str, name))
