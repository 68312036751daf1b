"""The host's part of a run in a stack: its counters, random streams and envs."""

import contextlib
import copy
import math
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from packtune.engines.seeding import Stream, generator
from packtune.envs.failures import EnvFailure
from packtune.envs.stepping.run_envs import RunEnvs
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.hyperparameters.schedules import at_step, schedules_of
from packtune.search_spaces.configs import Run


class Streams(dict[Stream, np.random.Generator]):
    """A run's generators. Each is made when it is first used."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __missing__(self, stream: Stream) -> np.random.Generator:
        return self.setdefault(stream, generator(self._seed, stream))


@dataclass
class Member:
    """One run of a stack. If it is not `active`, it has ended or is padding, and is ignored."""

    run: Run
    active: bool = True
    env_stream: Stream = Stream.ENVS
    steps: int = 0
    iterations: int = 0
    envs: RunEnvs | None = None
    failure: str | None = None
    round: int = 0
    """The number of the current round (a rollout and an update) within the iteration."""
    slot: int = 0
    stored: int = 0
    """Its place among the stack's replay buffers, and the steps that it has ever stored."""
    params: StackableParams = field(init=False)
    """Its parameters for the current iteration, once `follow_schedule` has been called."""
    streams: Streams = field(init=False)
    experience: dict[str, Any] = field(default_factory=dict)
    """What episode hooks remember of the run."""
    buffer: list[tuple[np.ndarray, ...]] = field(default_factory=list)
    """Batches that the algorithm keeps in host memory. A checkpoint holds them."""
    parts: list["Member"] = field(default_factory=list)
    """If a sampler steps its envs in groups, a member that holds each group."""

    def __post_init__(self) -> None:
        self.streams, self.params = Streams(self.run.seed), self._scheduled()

    def _scheduled(self) -> StackableParams:
        params = self.run.config.params_at(self.iterations)
        assert isinstance(params, StackableParams)
        return params

    def follow_schedule(self) -> None:
        """Switch to the values that PBT has set, times the factors of the spec's `schedules`."""
        if (params := at_step(self._scheduled(), self.steps)) != self.params:
            self.params = params
            vars(self).pop("numbers", None)

    @cached_property
    def scheduled_names(self) -> list[str]:
        """The numbers that have one of the spec's `schedules`."""
        return list(schedules_of(self.params))

    @cached_property
    def stream_key(self) -> int:
        """Its seed for `CountedDraws`."""
        return int(generator(self.run.seed, Stream.COUNTED).integers(2**63))

    @cached_property
    def numbers(self) -> np.ndarray:
        """Its per-run hyperparameters before any decay. A limit that is off is infinite."""
        values = [getattr(self.params, name) for name in self.params.float_numbers()]
        return np.array([math.inf if each is None else each for each in values], np.float64)

    @cached_property
    def has_decays(self) -> bool:
        """Whether a setting such as `lr_schedule` changes any of its `numbers` as it trains."""
        kinds = {getattr(self.params, each.kind) for each in self.params.schedules().values()}
        return bool(kinds - {"none"})

    def saved(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "iterations": self.iterations,
            "streams": {name.name: each.bit_generator.state for name, each in self.streams.items()},
            "experience": copy.deepcopy(self.experience),
            "buffer": list(self.buffer),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps, self.iterations = saved["steps"], saved["iterations"]
        for name, state in saved["streams"].items():
            self.streams[Stream[name]].bit_generator.state = state
        self.experience |= copy.deepcopy(saved["experience"])
        self.buffer = list(saved["buffer"])

    def close(self) -> None:
        envs, self.envs, self.active = self.envs, None, False
        self.buffer.clear()
        for part in self.parts:
            part.close()
        with contextlib.suppress(EnvFailure):
            if envs is not None:
                envs.close()
