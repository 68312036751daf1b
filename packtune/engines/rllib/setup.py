"""Carries a run's settings to RLlib's learners and env runners, inside its `AlgorithmConfig`."""

import random
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from packtune.engines.seeding import Stream, derived_seed
from packtune.engines.trainer import Allocation
from packtune.search_spaces.configs import Run

KEY = "packtune"
LEARNER, TRAINING_RUNNER, EVALUATION_RUNNER = range(3)


@dataclass(frozen=True)
class RunSetup:
    """The run, allocation and seeds with which each learner and env runner sets itself up.

    `resumed_at` is the run's step count at the start. It enters every seed, so that a resumed run
    does not draw the same random numbers again.
    """

    run: Run
    allocation: Allocation
    stall_seconds: float
    resumed_at: int

    @staticmethod
    def of(config: Any) -> "RunSetup":
        """The setup that an `AlgorithmConfig` carries."""
        setup: RunSetup = config.learner_config_dict[KEY]
        return setup

    def seed(self, stream: Stream, *path: int) -> int:
        return derived_seed(self.run.seed, stream, self.resumed_at, *path)

    def seed_process(self, *path: int) -> None:
        """Seed this process's global generators, from which RLlib draws.

        RLlib's own seeding would give runs with neighbouring seeds the same streams.
        """
        seed_global_generators(self.seed(Stream.PROCESS, *path))


def seed_global_generators(seed: int) -> None:
    for seed_generator in (random.seed, np.random.seed, torch.manual_seed):
        seed_generator(seed)
