"""Steps a gymnax or Brax env for all runs of a stack in one call, with a key for each env.

Between rollouts, each env's key and state lie in the stack's state, as a row of words.
"""

import functools
import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import jax
import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.envs.base import EnvSource
from packtune.engines.fused.envs.steps import InfoDefaults, Steps
from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.seeding import derived_seed
from packtune.envs.building.builder import mask_of
from packtune.envs.failures import EnvFailure, call_env, call_unwatched
from packtune.envs.jax_envs.programs import (
    TiledEnvs,
    batch_program,
    first_words,
    in_whole_tiles,
    tile_for,
)
from packtune.envs.jax_envs.rows import INFO, REWARD, TERMINATED, TRUNCATED, RowEnv, Rows
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL, EnvsWanted

_WORDS = "env_words"


class _JaxEnvs(ABC):
    """What the `StackEnvs` of a JAX env share, wherever they step."""

    seconds = 0.0

    def __init__(self, source: EnvSource, env: RowEnv, count: int, info: InfoDefaults) -> None:
        self._source, self._env, self.facts = source, env, source.facts
        self._count, self._info = count, info
        self._uint8 = source.run.params.keeps_uint8(self.facts)
        masks = (slice(x.first, x.first + x.size) for x in self.facts.entries if x.key == MASK)
        self._mask = next(masks, None) if MASK in info else None
        secrets = mask_of(source.run.env)
        self._calling = functools.partial(call_env, source.watch, "", mask=secrets)
        self._compiling = functools.partial(call_unwatched, source.watch, mask=secrets)

    @abstractmethod
    def _started(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """The words and the observations of one run's new envs."""

    def open(self, member: Member) -> Arrays:
        words, seen = self._started(derived_seed(member.run.seed, member.env_stream, member.steps))
        info = {name: np.stack([each] * self._count) for name, each in self._info.items()}
        return (
            info
            | ({MASK: seen[:, self._mask] != 0} if self._mask else {})
            | {"observation": seen.astype(np.uint8 if self._uint8 else np.float32)}
            | {_WORDS: words, "done": np.zeros(self._count, bool)}
        )

    @abstractmethod
    def _layout(self) -> tuple[str, int]:
        """What a run's words hold, and for how many envs."""

    def save(self, member: Member) -> bytes | None:
        """The stack's state holds the envs. This says how to read them."""
        return pickle.dumps(self._layout())

    def reopen(self, member: Member, saved: bytes) -> None:
        if saved != self.save(member):
            raise EnvFailure("the env's state now has another form")

    def is_movable(self, member: Member) -> bool:
        return True

    def noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """An empty row for each step, since the envs hold their keys."""
        return torch.empty(steps, 0)

    def _steps(self, state: Tensors, outcomes: Tensor, finals: Tensor, masks: Tensor) -> Steps:
        """The rollout's `Steps`, from arrays of [runs, steps, envs, ...]."""
        shape = outcomes.shape[:3]
        info = {
            n: state[n][:, None].expand(*shape, *x.shape).clone() for n, x in self._info.items()
        }
        if self._mask:
            info[MASK] = masks
        for column, metric in enumerate(self._source.metrics if METRICS in info else ()):
            if metric.name in (keys := self._env.info_keys):
                info[METRICS][..., column] = outcomes[..., INFO + keys.index(metric.name)]
        rewards = outcomes[..., REWARD].contiguous()
        terminated, truncated = outcomes[..., TERMINATED] > 0, outcomes[..., TRUNCATED] > 0
        return Steps.following(
            state, rewards, rewards, terminated, truncated, info | {FINAL: finals}
        )


class CpuJaxEnvs(_JaxEnvs):
    """Steps in tiles, none of which holds two runs' envs. As with `HostEnvs`, a kernel may act."""

    def __init__(self, source: EnvSource, env: RowEnv, count: int, info: InfoDefaults) -> None:
        super().__init__(source, env, count, info)
        # An evaluation shares the code that trains, unless that would step mostly spare envs.
        tile = tile_for(source.run.env.count)
        self._tile = tile if tile <= 2 * count else count
        self._padded = in_whole_tiles(count, self._tile)
        self._tiles = self._compiling(TiledEnvs, env, self._tile, source.runs * self._padded)
        self._wanted = EnvsWanted(count, self.facts.observation_size, self._uint8)
        final = self._wanted.blank().observations[0]
        self._wanted = replace(self._wanted, info={**info, FINAL: final})

    def _layout(self) -> tuple[str, int]:
        return str(self._env.state), self._padded

    def _started(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        self._tiles.load(first_words(self._env, seed, self._padded))
        rows = self._calling(self._tiles.advance, True)
        return rows.words.copy(), rows.observations[: self._count].copy()

    def _by_run(self, rows: np.ndarray) -> np.ndarray:
        return rows.reshape(-1, self._padded, rows.shape[1])[:, : self._count]

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None:
        if (
            len(words := state[_WORDS].numpy().reshape(-1, *self._env.like.words.shape))
            > self._tiles.room
        ):
            self._tiles = self._compiling(TiledEnvs, self._env, self._tile, len(words))
        self._actions = self._by_run(self._tiles.load(words))
        self.latest, self.seconds = self._wanted.blank(len(members)), 0.0

        def for_each_step(row: np.ndarray) -> np.ndarray:
            return np.empty((len(members), len(noise), self._count, *row.shape), row.dtype)

        self._outcomes = for_each_step(self._env.like.outcomes)
        self._finals = for_each_step(self._wanted.info[FINAL])
        self._masks = for_each_step(self._info[MASK] if self._mask else np.empty(0))

    def begin_in_place(self, members: Sequence[Member], state: Tensors, steps: int) -> Tensor:
        """As in `HostEnvs`, like `advance`."""
        self.begin(members, state, self.noise(members, steps))
        for name in self._info:
            self.latest.info[name][:] = state[name].numpy()
        return torch.from_numpy(self.latest.observations).copy_(state["observation"])

    def step(self, step: int, actions: Tensor) -> Tensor:
        self.advance(step, actions.numpy())
        return torch.from_numpy(self.latest.observations)

    def advance(self, step: int, actions: np.ndarray) -> None:
        began, latest = time.perf_counter(), self.latest
        self._actions[:] = actions.reshape(self._actions.shape)
        seen, finals, outcomes = map(self._by_run, self._calling(self._tiles.advance)[1:])
        latest.observations[:] = seen
        latest.info[FINAL][:] = self._finals[:, step] = finals
        self._outcomes[:, step] = outcomes
        for name, column in (
            ("reward", REWARD),
            ("terminated", TERMINATED),
            ("truncated", TRUNCATED),
        ):
            latest.outcomes[name] = outcomes[..., column]
        if self._mask:
            latest.info[MASK][:] = self._masks[:, step] = seen[..., self._mask] != 0
        self.seconds += time.perf_counter() - began

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        outcomes = self.latest.outcomes
        known = {**self.latest.info, "done": outcomes["terminated"] | outcomes["truncated"]}
        return {name: torch.from_numpy(known[name].copy()) for name in names}

    def finish(self, state: Tensors) -> Steps:
        state[_WORDS].numpy()[:] = self._tiles.latest().words.reshape(state[_WORDS].shape)
        return self._steps(
            state, *map(torch.from_numpy, (self._outcomes, self._finals, self._masks))
        )


class DeviceJaxEnvs(_JaxEnvs):
    """Steps all envs as one batch. Arrays pass by DLPack, so the host neither copies nor waits.

    Each library has its own stream, and the one that takes an array makes its stream wait for the
    other's work so far. Every call takes arrays from torch and gives some back, so the two streams
    take strict turns, and neither can reuse memory that the other has still to read.
    """

    def __init__(
        self, source: EnvSource, env: RowEnv, count: int, info: InfoDefaults, device: torch.device
    ) -> None:
        super().__init__(source, env, count, info)
        # JAX is on the CPU also beside a card, if it was installed without CUDA.
        self._device, self._jax_device = device, torch.from_dlpack(jax.numpy.zeros(1)).device

    def _layout(self) -> tuple[str, int]:
        return str(self._env.state), self._count

    def _advanced(self, words: Tensor, actions: Tensor, is_first: bool) -> Rows:
        program = self._compiling(batch_program, self._env, len(words), is_first)

        def exchange() -> Rows:
            flat = (each.to(self._jax_device).reshape(-1).contiguous() for each in (words, actions))
            given = map(jax.dlpack.from_dlpack, flat)
            return Rows(*map(torch.from_dlpack, program(*given)))

        return self._calling(exchange)

    def _started(self, seed: int) -> tuple[np.ndarray, np.ndarray]:
        words = torch.from_numpy(first_words(self._env, seed, self._count))
        rows = self._advanced(words, torch.zeros(self._count, self._env.entries), is_first=True)
        return rows.words.cpu().numpy(), rows.observations.cpu().numpy()

    def begin(self, members: Sequence[Member], state: Tensors, noise: Tensor) -> None:
        self._words, self._taken = state[_WORDS].flatten(0, 1), list[tuple[Tensor, ...]]()
        self._constant = {name: state[name] for name in self._info}

    def step(self, step: int, actions: Tensor) -> Tensor:
        flat = actions.reshape(len(self._words), -1).float()
        self._words, *results = self._advanced(self._words, flat, is_first=False)
        seen, finals, outcomes = (
            x.to(self._device).unflatten(0, (-1, self._count)) for x in results
        )
        dtype = torch.uint8 if self._uint8 else torch.float32
        masks = seen[..., self._mask] != 0 if self._mask else seen.new_empty(*seen.shape[:2], 0)
        self._taken.append((outcomes, finals.to(dtype), masks))
        return seen.to(dtype)

    def signals(self, step: int, names: Sequence[str]) -> Tensors:
        outcomes, _, masks = self._taken[-1]
        known = self._constant | ({MASK: masks} if self._mask else {})
        if "done" in names:
            known["done"] = outcomes[..., TERMINATED] + outcomes[..., TRUNCATED] > 0
        return {name: known[name] for name in names}

    def finish(self, state: Tensors) -> Steps:
        state[_WORDS].copy_(self._words.view(state[_WORDS].shape))
        columns, self._taken = zip(*self._taken, strict=True), []
        return self._steps(state, *(torch.stack(each, dim=1) for each in columns))
