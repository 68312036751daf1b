"""A VMAS simulator that belongs to one run, with random generators of its own."""

import contextlib
import io
import random
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Self

import cloudpickle
import numpy as np
import torch
from torch import Tensor

from packtune.envs.failures import EnvMistake
from packtune.envs.vmas.steps import StepReader, VmasStep
from packtune.search_spaces.schema.metrics import Metric

Build = Callable[[int], Any]
"""Builds a VMAS env with this many envs."""
_PICKLE: Any = SimpleNamespace(__name__="pickle", Pickler=cloudpickle.Pickler)


class Generators:
    """The states of torch's, numpy's and Python's generators. VMAS has one set for all its envs.

    It leaves a GPU's generator alone, so that one is seeded anew for each call.
    """

    def __init__(self, seed: int = 0) -> None:
        self.states = [
            torch.Generator().manual_seed(seed).get_state(),
            np.random.RandomState(seed).get_state(),
            random.Random(seed).getstate(),
        ]
        self._seeds = random.Random(seed)

    @contextlib.contextmanager
    def in_use(self, device: torch.device | None = None) -> Iterator[None]:
        """Have VMAS use and advance these states."""
        from vmas.simulator.environment import Environment

        if device and device.type == "cuda":
            torch.cuda.manual_seed(self._seeds.getrandbits(63))
        shared = Environment.vmas_random_state
        before, shared[:] = shared[:], self.states
        try:
            yield
        finally:
            self.states[:], shared[:] = shared, before


def built(build: Build, count: int) -> Any:
    """What a scenario draws as it is built is the same for all runs."""
    with Generators().in_use():
        return build(count)


class Simulator:
    """All of one run's envs. Each resets within its episode's last step."""

    observations: Tensor
    """Those to act on next."""

    def __init__(self, env: Any, metrics: Sequence[Metric]) -> None:
        self.env, self.reader, self._generators = env, StepReader(env, metrics), Generators()

    def reset(self, seed: int | None) -> None:
        if seed is not None:
            self._generators = Generators(seed)
        with self._generators.in_use(self.env.device):
            self.observations = self.reader.reset()

    def step(self, actions: Tensor) -> VmasStep:
        with self._generators.in_use(self.env.device):
            step = self.reader.step(actions)
            self.observations, done = step.observations, step.done
            if ended := done.nonzero().ravel().tolist():
                first = self._restart(ended)
                self.observations = torch.where(done[:, None], first, step.observations)
        return step

    def _restart(self, ended: list[int]) -> Tensor:
        if len(ended) == self.env.num_envs:
            return self.reader.reset()
        for index in ended:
            self.env.reset_at(index, return_observations=False)
        return self.reader.joined(self.env.get_from_scenario(True, False, False, False)[0])

    def pickled(self) -> bytes:
        """Through torch, since a plain pickle would part the tensors that share memory."""
        saved = self.env, self._generators, self.observations
        torch.save(saved, content := io.BytesIO(), _PICKLE)
        return content.getvalue()

    def saved(self) -> bytes | None:
        """None where it has come to hold something that does not pickle."""
        with contextlib.suppress(Exception):
            return self.pickled()
        return None

    @classmethod
    def loaded(cls, content: bytes, metrics: Sequence[Metric], device: torch.device) -> Self:
        env, generators, observations = torch.load(io.BytesIO(content), weights_only=False)
        if env.device.type != device.type:
            raise EnvMistake(f"they were on {env.device.type}, and the run is now on {device.type}")
        simulator = cls(env, metrics)
        simulator._generators, simulator.observations = generators, observations
        return simulator

    def close(self) -> None:
        """A VMAS env holds nothing until it renders."""
