"""The contract of an engine: a way of training, such as the fused engine or RLlib.

An `Engine` is asked questions while a sweep is planned, so its module imports neither Ray nor
torch. In a trial it starts a `Trainer`, which does the work.
"""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from packtune.engines.trainer import Allocation, PolicyWeights, Trainer
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.parameter import Refusal
from packtune.process_state import cache_folder
from packtune.search_spaces.configs import Config, Footprint, Overhead, Rates, Run
from packtune.search_spaces.reading.document import KeyPath, Remark
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.checkpoints import EngineState


class Unsupported(NamedTuple):
    """A feature that a config asks for and an engine lacks. `key` is where the spec sets it."""

    key: str
    description: str


class IdleSetting(NamedTuple):
    """A setting of a spec that may change nothing in any of its configs.

    It draws a warning. It is refused if it `is_searched`, and in a new sweep also if it
    `is_never_read`, whatever the other settings are.
    """

    path: KeyPath
    reason: str
    is_searched: bool = False
    is_never_read: bool = False


class LoadedPolicy(Protocol):
    """A trained policy that has been loaded to act greedily in one env."""

    info_defaults: Mapping[str, np.ndarray]
    """The keys of `info` that it reads, such as an action mask, each with a default value."""

    def act(self, observation: np.ndarray, info: dict[str, np.ndarray]) -> np.ndarray:
        """Map a flat float32 observation to the flat action that an evaluation would take."""

    def reset(self) -> None:
        """Clear any recurrent state, at the start of an episode."""

    def carried_memory(self) -> Mapping[str, np.ndarray]:
        """Its recurrent state at an episode's start, as arrays of the shape [1, ...]."""

    def act_on_tensors(self, observation: Any, info: dict[str, Any], memory: dict[str, Any]) -> Any:
        """`act` on torch tensors [1, ...], which the ONNX export traces. Updates `memory` in place.

        Raises BadInput for a policy that cannot be traced.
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
    """The host time of its own code, for the planner's estimates. The default is RLlib's."""
    trial_imports: tuple[str, ...] = ()
    """Slow modules that `start` imports. The embedded Ray imports them once for all its workers."""

    @abstractmethod
    def trains(self, algorithm: str) -> bool: ...

    @abstractmethod
    def unsupported(self, params: AlgorithmParams, env: EnvFacts | None) -> Iterator[Unsupported]:
        """Yield each setting of a config, or feature of its env, that this engine cannot honour."""

    def spec_faults(self, spec: Spec) -> Iterator[Remark]:
        """Yield the errors in the spec's settings for this engine. Called before it is expanded."""
        return iter(())

    def spec_warnings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[Remark]:
        """Yield warnings about valid settings for this engine, once the configs are known."""
        return iter(())

    def idle_settings(self, spec: Spec, configs: Sequence[Config]) -> Iterator[IdleSetting]:
        """Yield the spec's settings for this engine that may change nothing in these configs."""
        return iter(())

    def refusals(self, params: AlgorithmParams) -> Iterator[Refusal]:
        """Yield why this engine cannot train a config. Called only if it breaks no other rule."""
        return iter(())

    def own_code_faults(self, configs: Sequence[Config]) -> Iterator[Refusal]:
        """Try the user's algorithm for some configs of one shape, and yield what fails."""
        return iter(())

    def opponent_faults(self, run: Run, stall_seconds: float) -> Iterator[str]:
        """Let the fixed opponent of a run's `self_play` make a few moves, and yield what fails."""
        return iter(())

    def weight_precisions(self, params: AlgorithmParams) -> set[str]:
        """The precisions to which it converts a module's weights. Autocast converts none."""
        return {params.inference_precision}

    def stacks(self, params: AlgorithmParams) -> bool:
        """Whether one trial can train several runs with these parameters, as one batched model."""
        return False

    @abstractmethod
    def footprint(self, params: AlgorithmParams, env: EnvFacts) -> Footprint: ...

    def rates(self, params: AlgorithmParams, env: EnvFacts) -> Rates:
        """The speed of its own code on a CPU, for a run's `cost` and a sweep's estimated time."""
        return Rates()

    def acts_on_gpu(self, params: AlgorithmParams, learner_has_gpu: bool) -> bool:
        return learner_has_gpu

    @abstractmethod
    def start(
        self,
        runs: Sequence[Run],
        allocation: Allocation,
        saved: Mapping[str, EngineState],
        watch: StallWatch,
    ) -> Trainer:
        """Build the trainer of a trial's runs, in the worker. Those in `saved` resume."""

    @abstractmethod
    def load_policy(
        self,
        params: AlgorithmParams,
        weights: PolicyWeights,
        observations: gym.Space[Any],
        actions: gym.Space[Any],
    ) -> LoadedPolicy:
        """Rebuild a policy from its stored weights. Raises BadInput if they do not fit the net."""


def start_trainer(
    runs: Sequence[Run], allocation: Allocation, saved: Mapping[str, EngineState], watch: StallWatch
) -> Trainer:
    """Start a trial's trainer, with the engine that its runs' config names."""
    # Set first, or `torch.compile` settles on a folder among the temporary files.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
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
