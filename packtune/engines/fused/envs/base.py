"""The contract of an env source, which builds the envs of all runs of a stack."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import gymnasium as gym

from packtune.engines.fused.draws import Draws
from packtune.engines.fused.envs.steps import InfoDefaults, StackEnvs
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.search_spaces.configs import Run


class EnvSource(ABC):
    """Builds the envs of a stack, for training and for evaluation, and owns what they share.

    `run` is one of the stack's runs, and `runs` their number. A new source is a subclass and a
    line in registry.py. Its constructor sets `facts` and `action_space`.
    """

    on_device: ClassVar[bool] = False
    """Whether its envs take and give tensors on the training device, and not numpy's arrays."""
    facts: EnvFacts
    action_space: gym.Space[Any]
    agent_spaces: Sequence[Spaces] = ()
    needs_one_size = False
    """Whether its bits depend on the stack's size, which must then be padded and stay fixed."""
    neighbours: Sequence[str] = ()
    """The ids of the stack's runs, if they share envs so that each one's bits depend on all."""

    def __init__(self, run: Run, runs: int, watch: StallWatch) -> None:
        self.run, self.runs, self.watch, self.metrics = run, runs, watch, run.env.metrics

    @staticmethod
    @abstractmethod
    def suits(run: Run) -> bool:
        """Whether to use it. This decides a run's bits, so it must ignore the stack's size."""

    @abstractmethod
    def envs(self, count: int, info: InfoDefaults, draws: Draws) -> StackEnvs:
        """`count` envs for each run, on the device of `draws`. `info` joins the stack's state."""

    def meet(self, runs: Sequence[Run]) -> None:  # noqa: B027
        """Called with all the stack's runs, before any envs are asked for."""

    def for_evaluation(self, run: Run) -> Self:
        """The source of an evaluation in this run's env. The caller closes one that is new."""
        return self if run.env.settings == self.run.env.settings else self.like(run)

    def like(self, run: Run) -> Self:
        """A second source for the same stack, which builds this run's env instead."""
        return type(self)(run, self.runs, self.watch)

    def close(self) -> None:  # noqa: B027
        """End what its envs share, such as processes."""
