"""What the processes of an RLlib run need to know, carried inside its `AlgorithmConfig`."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packtune.engines.base import Allocation
from packtune.engines.seeding import Stream, derived_seed
from packtune.search_spaces.configs import Run

KEY = "packtune"
LEARNER, TRAINING_RUNNER, EVALUATION_RUNNER = range(3)


@dataclass(frozen=True)
class RunSetup:
    """`resumed_at` is the run's step count at the start, so that a resumed run draws afresh."""

    run: Run
    allocation: Allocation
    stall_seconds: float
    resumed_at: int

    @staticmethod
    def of(config: Any) -> "RunSetup":
        setup: RunSetup = config.learner_config_dict[KEY]
        return setup

    def seed(self, stream: Stream, *path: int) -> int:
        return derived_seed(self.run.seed, stream, self.resumed_at, *path)

    def seed_process(self, *path: int) -> None:
        """RLlib draws from the global generators, and gives neighbouring runs the same seeds."""
        seed = self.seed(Stream.PROCESS, *path)
        random.seed(seed)
        np.random.seed(seed)
        torch.manual_seed(seed)
