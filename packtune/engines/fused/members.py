"""What a run keeps on the host while its tensors are rows of a stack."""

import contextlib
import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from packtune.engines.fused.episodes.recent_episodes import RecentEpisodes
from packtune.engines.seeding import Stream, generator
from packtune.envs.failures import EnvFailure
from packtune.envs.stepping.run_envs import RunEnvs
from packtune.hyperparameters.groups.stackable import StackableParams
from packtune.search_spaces.configs import Run


class Streams(dict[Stream, np.random.Generator]):
    """A run's generators. Each is made when it is first used."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def __missing__(self, stream: Stream) -> np.random.Generator:
        return self.setdefault(stream, generator(self._seed, stream))


@dataclass
class Member:
    """One row of a stack. One that is not `active` is computed, and nobody reads the result."""

    run: Run
    active: bool = True
    env_stream: Stream = Stream.ENVS
    steps: int = 0
    iterations: int = 0
    envs: RunEnvs | None = None
    failure: str | None = None
    round: int = 0
    """Which of its iteration's rounds is under way."""
    slot: int = 0
    stored: int = 0
    """Where its replay buffer lies, and how many steps it has ever stored there."""
    params: StackableParams = field(init=False)
    streams: Streams = field(init=False)
    recent: RecentEpisodes = field(init=False)
    buffer: list[tuple[np.ndarray, ...]] = field(default_factory=list)
    """Samples that the algorithm keeps in host memory. A checkpoint holds them."""
    parts: list["Member"] = field(default_factory=list)
    """Where its envs are stepped in groups, a stand-in that holds each group."""

    def __post_init__(self) -> None:
        self.streams, self.params = Streams(self.run.seed), self._scheduled()
        self.recent = RecentEpisodes(self.params.gamma)

    def _scheduled(self) -> StackableParams:
        params = self.run.config.params_at(self.iterations)
        assert isinstance(params, StackableParams)
        return params

    def follow_schedule(self) -> None:
        """Take the parameters that its config's schedule gives the coming iteration."""
        if (params := self._scheduled()) != self.params:
            self.params = params
            vars(self).pop("numbers", None)
        if not params.adaptive_gamma:
            self.recent.gamma = params.gamma

    @cached_property
    def stream_key(self) -> int:
        """The key of its counter-based streams."""
        return int(generator(self.run.seed, Stream.COUNTED).integers(2**63))

    @cached_property
    def numbers(self) -> np.ndarray:
        """Its `float_numbers`, before any decay. A limit that is switched off is infinite."""
        values = [getattr(self.params, name) for name in self.params.float_numbers()]
        return np.array([math.inf if each is None else each for each in values], np.float64)

    @cached_property
    def has_moving_numbers(self) -> bool:
        kinds = {getattr(self.params, each.kind) for each in self.params.schedules().values()}
        return bool(kinds - {"none"}) or self.params.adaptive_gamma

    def saved(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "iterations": self.iterations,
            "streams": {name.name: each.bit_generator.state for name, each in self.streams.items()},
            "experience": asdict(self.recent),
            "buffer": list(self.buffer),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps, self.iterations = saved["steps"], saved["iterations"]
        for name, state in saved["streams"].items():
            self.streams[Stream[name]].bit_generator.state = state
        self.recent, self.buffer = RecentEpisodes(**saved["experience"]), list(saved["buffer"])

    def close(self) -> None:
        envs, self.envs, self.active = self.envs, None, False
        self.buffer.clear()
        for part in self.parts:
            part.close()
        with contextlib.suppress(EnvFailure):
            if envs is not None:
                envs.close()
