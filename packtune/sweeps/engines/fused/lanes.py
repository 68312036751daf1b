"""What a run keeps on the host while its tensors sit in a stack."""

import contextlib
from dataclasses import dataclass, field

import numpy as np

from packtune.search_spaces.configs import Run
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

    def __post_init__(self) -> None:
        drawn = (Stream.ACTIONS, Stream.SHUFFLE, self.env_stream)
        self.streams = {stream: generator(self.run.seed, stream) for stream in drawn}

    def close(self) -> None:
        envs, self.envs, self.active = self.envs, None, False
        with contextlib.suppress(EnvFailure):
            if envs is not None:
                envs.close()
