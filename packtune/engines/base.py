"""The contract of an engine.

An `Engine` is asked questions while a sweep is planned, so its module imports neither Ray nor
torch. In a trial it starts a `Trainer`, which does the work.
"""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import gymnasium as gym
import numpy as np

from packtune.engines.compilers import keep_torchs_cache
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput
from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.refusal import Refusal
from packtune.search_spaces.configs import Config, Footprint, Overhead, Run
from packtune.search_spaces.reading.document import KeyPath
from packtune.search_spaces.schema.spec import FinalEvaluation, Spec
from packtune.store.runs.checkpoints import EngineState
from packtune.store.runs.scores import Episodes


@dataclass(frozen=True)
class Allocation:
    """What a trial was given: each learner's GPU share, in units of 1 / ONE.

    On a GPU a stack is padded to at least `padded_size` runs. The rest is for a user's own trainer,
    which keeps its own files and count: the sweep folder, its budget, and the step of its pause.
    """

    share: int = 0
    simulated: bool = False
    padded_size: int = 0
    location: str = ""
    steps: int | None = None
    pause_at: int | None = None


@dataclass(frozen=True)
class IterationResult:
    """One iteration of one run. `steps` and `episodes` are those of this iteration alone."""

    steps: int
    episodes: Episodes
    statistics: Mapping[str, float]
    weights: np.ndarray
    """The flat weights, or a hash of them as floats that are finite only if the weights are."""
    frames: Sequence[np.ndarray] = ()
    """The video of this iteration's evaluation."""
    metrics: Mapping[str, np.ndarray] = field(default_factory=dict)
    """By name, each episode's value. NaN where its `info` had none."""
    seconds: float | None = None
    """How long it took, where that is not the time of the call that gave it."""
    lack: "RunFailure | None" = None
    """How the run fails if it ends here, for a metric that has not come."""


@dataclass(frozen=True)
class RunFailure:
    """Ends one run. The others of its trial go on."""

    status: Literal["diverged", "failed"]
    error: str


class Restart(NamedTuple):
    """Empties a run's history. If it `has_resumed`, its earlier iterations are given once more.

    `code` has the hashes of the files with which those iterations began.
    """

    has_resumed: bool
    note: str | None
    code: Mapping[str, str]


class RunEnd(NamedTuple):
    """A run has ended by itself. `metrics` are those that came after its last iteration.

    It `is_early` where it has ended far short of its budget.
    """

    metrics: Mapping[str, np.ndarray]
    is_early: bool = False


Outcome = IterationResult | RunFailure | Restart | RunEnd


class Evaluated(NamedTuple):
    """A final evaluation of one run: its mean return, and each episode's metrics by name."""

    score: float
    metrics: Mapping[str, np.ndarray]


class Unsupported(NamedTuple):
    """Something that a config asks for and an engine lacks. `key` is where the spec sets it."""

    key: str
    description: str


PolicyWeights = dict[str, np.ndarray]
"""The weights that a run needs to act, by name. docs/reference/folder.md lists each engine's."""


class Trainer(Protocol):
    """Trains the runs of one trial, an iteration at a time. Runs are named by their `key`."""

    inexact: dict[str, str | None]
    """The runs that were resumed without some of their state, with the cause if it is a fault."""
    notes: list[str]
    """What the report should say of every run."""
    warm_up_iterations: int
    """How many iterations pass before each takes its usual time."""
    works_ahead: bool
    """Whether its device is already on the next iteration when `iterate` returns."""
    reports_tables: bool
    """Whether `iterate` gives an `IterationTable` whose runs keep their rows. The trial then keeps
    its books in arrays too, which gives other hashes."""

    def iterate(self) -> Mapping[str, Outcome]:
        """Train every run for one iteration. One that `works_ahead` may give nothing yet."""

    def roll_back(self) -> bool:
        """After `iterate` has raised, get ready to `save` what was learnt before, if it can."""

    def save(self, key: str) -> EngineState: ...

    def is_movable(self) -> bool:
        """Whether its runs would go on in another trial exactly, and at little cost."""

    def policy(self, key: str) -> PolicyWeights:
        """Empty where packtune could not load it."""

    def evaluate(
        self, keys: Collection[str], settings: FinalEvaluation
    ) -> Mapping[str, Evaluated | RunFailure]:
        """Score each run's `policy`, greedily, on env seeds that follow from the run's seed."""

    def copy_run(self, source: str, run: Run) -> None:
        """Make a run the exact copy of another with its env and seed, but for `run`'s schedule.

        Only an engine that stacks runs, and resumes them exactly, is asked.
        """

    def start_from_policy(self, key: str, weights: PolicyWeights) -> None:
        """Make a run act as this policy does. Raises BadInput if the nets differ."""

    def drop(self, keys: Collection[str]) -> None:
        """Stop training these runs."""

    def actors(self) -> list[dict[str, Any]]:
        """`ProcessDevice.facts` of each process, in the order of the trial's bundles."""

    def computed_in(self) -> dict[str, Any]:
        """`device`, `stack_size`, `compiled`, `compiler`, `learner_dtype` and `inference_dtype`.

        Where they apply, also `needs_one_size`, as in a back end, the kind of `streams`, and
        what in its `sampling` gives other bits than the first release did. `code` has the hashes of
        the user's files that other processes ran.
        """

    def close(self) -> None: ...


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
