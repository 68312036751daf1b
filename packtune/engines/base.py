"""The contract of an engine.

An `Engine` is asked questions while a sweep is planned, so its module imports neither Ray nor
torch. In a trial it starts a `Trainer`, which does the work.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from packtune.engines.compilers import keep_torchs_cache
from packtune.engines.trainer import Allocation, PolicyWeights, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import Refusal
from packtune.search_spaces.configs import Config, Footprint, Overhead, Run
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.checkpoints import EngineState


class Unsupported(NamedTuple):
    """Something that a config asks for and an engine lacks. `key` is where the spec sets it."""

    key: str
    description: str


class LoadedPolicy(Protocol):
    """A stored policy that plays one env."""

    info_defaults: Mapping[str, np.ndarray]
    """What it reads beside the observation, each with a value that stands in."""

    def act(self, observation: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        """From a flat float32 observation to the flat action that an evaluation would take."""

    def reset(self) -> None:
        """Forget the episode so far."""

    def carried_memory(self) -> Mapping[str, np.ndarray]:
        """What it carries from step to step, as [1, ...] at an episode's start."""

    def act_on_tensors(self, observation: Any, info: dict[str, Any], memory: dict[str, Any]) -> Any:
        """As `act`, on torch tensors [1, ...] so that it can be traced. Changes `memory` in place.

        Raises BadInput where it has no such form.
        """


class Engine(ABC):
    """A way of training. Each config carries its engine to the worker, so an engine must pickle.

    The planner's part of this contract is `EngineProfile`.
    """

    name: str
    resumes_exactly: bool
    """Whether a run that goes on from a checkpoint can equal one that never stopped."""
    has_env_processes = False
    """Whether it honours `num_env_processes`."""
    overhead = Overhead(step=1e-3, sample=1e-4, update=4e-3)
    """For estimates. The default is that of RLlib."""

    @abstractmethod
    def trains(self, algorithm: str) -> bool: ...

    @abstractmethod
    def unsupported(self, params: AlgorithmParams, env: EnvFacts | None) -> Iterator[Unsupported]:
        """What it would have to ignore of a config whose algorithm it trains."""

    def spec_faults(self, spec: Spec) -> Iterator[tuple[KeyPath, str]]:
        """What is wrong in the spec's settings for this engine, whichever configs use it."""
        return iter(())

    def spec_warnings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[tuple[KeyPath, str]]:
        """Which of the spec's valid settings for this engine may not do what their author meant."""
        return iter(())

    def idle_searches(self, spec: Spec, configs: Sequence[Config]) -> Iterator[tuple[KeyPath, str]]:
        """The searched settings for this engine that change nothing in these configs, and why."""
        return iter(())

    def refusals(self, params: AlgorithmParams) -> Iterator[Refusal]:
        """Why it cannot train a config that breaks no other rule."""
        return iter(())

    @abstractmethod
    def stacks(self, params: AlgorithmParams) -> bool: ...

    @abstractmethod
    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint: ...

    @abstractmethod
    def acts_on_gpu(self, params: AlgorithmParams, learner_has_gpu: bool) -> bool: ...

    @abstractmethod
    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        """Set up a trial's runs in this process. Those in `saved` go on from there."""

    @abstractmethod
    def load_policy(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> LoadedPolicy:
        """Raises BadInput where the weights do not fit the net, or the policy cannot be played."""


def start_trainer(
    runs: Sequence[Run], allocation: Allocation, saved: Mapping[str, EngineState], watch: StallWatch
) -> Trainer:
    """Start the engine that these runs carry."""
    keep_torchs_cache()
    engine = runs[0].config.engine
    assert isinstance(engine, Engine)
    return engine.start(runs, allocation, saved, watch)


def require_same_weights(found: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    """Raise BadInput unless a stored policy has exactly a net's names and shapes.

    A scalar is stored with the shape (1,).
    """
    for name in sorted(found.keys() | expected.keys()):
        stored, wanted = (
            f"the shape {tuple(each[name].shape) or (1,)}" if name in each else "no such weight"
            for each in (found, expected)
        )
        if stored != wanted:
            raise BadInput(
                f"the policy does not fit this env and model: for '{name}' the file has {stored}, "
                f"and the net has {wanted}"
            )
