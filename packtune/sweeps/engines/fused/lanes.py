"""What a run keeps on the host while its tensors sit in a stack."""

import contextlib
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from packtune.search_spaces.configs import Run
from packtune.sweeps.engines.fused.experience import Experience
from packtune.sweeps.envs.flat import EnvFailure, FlatEnvs
from packtune.sweeps.seeding import Stream, generator


@dataclass
class Lane:
    """A lane that is not `active` is computed with the others, and nobody reads the result."""

    run: Run
    active: bool = True
    env_stream: Stream = Stream.ENVS
    steps: int = 0
    iterations: int = 0
    envs: FlatEnvs | None = None
    failure: str | None = None
    streams: dict[Stream, np.random.Generator] = field(init=False)
    experience: Experience = field(init=False)
    buffer: list[tuple[np.ndarray, np.ndarray]] = field(default_factory=list)
    """The batches that wait for PPG's auxiliary phase."""

    def __post_init__(self) -> None:
        drawn = (Stream.ACTIONS, Stream.SHUFFLE, self.env_stream)
        self.streams = {stream: generator(self.run.seed, stream) for stream in drawn}
        self.experience = Experience(self.run.config.params["gamma"])

    def saved(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "iterations": self.iterations,
            "streams": {name.name: each.bit_generator.state for name, each in self.streams.items()},
            "experience": asdict(self.experience),
            "buffer": list(self.buffer),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.steps, self.iterations = saved["steps"], saved["iterations"]
        for stream, drawn in self.streams.items():
            drawn.bit_generator.state = saved["streams"][stream.name]
        self.experience, self.buffer = Experience(**saved["experience"]), list(saved["buffer"])

    def close(self) -> None:
        envs, self.envs, self.active = self.envs, None, False
        self.buffer.clear()
        with contextlib.suppress(EnvFailure):
            if envs is not None:
                envs.close()
