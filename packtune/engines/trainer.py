"""The contract of a `Trainer`: the object that an engine starts in a trial, and what it returns."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import FinalEvaluation
from packtune.store.runs.checkpoints import EngineState
from packtune.store.runs.scores import Episodes


@dataclass(frozen=True)
class Allocation:
    """The resources and limits of a trial, which an engine gets as it starts a trainer.

    `share` is each learner's part of a GPU, in ten-thousandths; if `simulated`, the CPU computes.
    On a GPU a stack is padded to `padded_size` runs. A user's own trainer keeps its own files and
    steps, so it also gets the sweep folder's `location`, its budget of `steps`, and `pause_at`.
    """

    share: int = 0
    simulated: bool = False
    padded_size: int = 0
    location: str = ""
    steps: int | None = None
    pause_at: int | None = None

    @property
    def device(self) -> str:
        return "cuda" if self.share and not self.simulated else "cpu"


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
    """Each metric's value in each episode, by the metric's name. NaN where `info` had none."""
    seconds: float | None = None
    """The iteration's duration, for a trainer that runs on between calls of `iterate`."""
    failure_if_last: "RunFailure | None" = None
    """The failure to record if the run ends now, because a metric has not been reported yet."""


@dataclass(frozen=True)
class RunFailure:
    """An outcome that ends one run as diverged or failed. The others of its trial go on."""

    status: Literal["diverged", "failed"]
    error: str


class Restart(NamedTuple):
    """An outcome that clears a run's history, when a user's own trainer starts to report.

    If that trainer `has_resumed`, its earlier iterations are then given once more. `code` has the
    hashes of the files with which those iterations began.
    """

    has_resumed: bool
    note: str | None
    code: Mapping[str, str]


class RunEnd(NamedTuple):
    """An outcome that says that a user's own trainer has finished.

    `metrics` were reported after its last iteration. `is_early` marks an end far short of its
    budget.
    """

    metrics: Mapping[str, np.ndarray]
    is_early: bool = False


Outcome = IterationResult | RunFailure | Restart | RunEnd


class Evaluated(NamedTuple):
    """A final evaluation of one run: its mean return, and each episode's metrics by name."""

    score: float
    metrics: Mapping[str, np.ndarray]


PolicyWeights = dict[str, np.ndarray]
"""The weights that a run needs to act, by name. docs/reference/folder.md lists each engine's."""


class Trainer(Protocol):
    """Trains the runs of one trial, an iteration at a time. Runs are named by their `key`."""

    inexact: dict[str, str | None]
    """The runs that were resumed without some of their state, each with any error behind that."""
    notes: list[str]
    """Remarks that are added to the record of each of its runs, and shown in the report."""
    warm_up_iterations: int
    """The number of first iterations that are slower than usual, which timings leave out."""
    works_ahead: bool
    """Whether its device is already on the next iteration when `iterate` returns."""
    reports_tables: bool
    """Whether `iterate` gives an `IterationTable` whose runs keep their rows. The trial then keeps
    its books in arrays too, which gives other hashes."""

    def iterate(self) -> Mapping[str, Outcome]:
        """Train every run for one iteration. One that `works_ahead` may give nothing yet."""

    def roll_back(self) -> bool:
        """Undo an iteration that raised. Returns whether `save` can now store the earlier state."""

    def save(self, key: str) -> EngineState: ...

    def is_movable(self) -> bool:
        """Whether its runs can move to another trial cheaply, and go on there bit for bit."""

    def policy(self, key: str) -> PolicyWeights:
        """The weights to store as a run's policy. Empty if packtune could not load them again."""

    def evaluate(
        self, keys: Collection[str], settings: FinalEvaluation
    ) -> Mapping[str, Evaluated | RunFailure]:
        """Score each run's `policy`, greedily, on env seeds that follow from the run's seed."""

    def copy_run(self, source: str, run: Run) -> None:
        """Overwrite a run with a copy of `source`, for population-based training.

        Both have the same env and seed, and `run` keeps its own schedule. It is called only on an
        engine that stacks runs and resumes them exactly.
        """

    def start_from_policy(self, key: str, weights: PolicyWeights) -> None:
        """Load the weights of `start_from` into a new run. Raises BadInput if the nets differ."""

    def drop(self, keys: Collection[str]) -> None:
        """Stop training these runs."""

    def actors(self) -> list[dict[str, Any]]:
        """The facts of each of the trial's processes, such as its device, in bundle order."""

    def computed_in(self) -> dict[str, Any]:
        """Describe how the runs were computed, for their records.

        The keys are `device`, `stack_size`, `compiled`, `compiler`, `learner_dtype` and
        `inference_dtype`. Where they apply, it adds `needs_one_size` (see the back ends), the kind
        of random `streams`, and under `code` the hashes of the user's files that other processes
        ran.
        """

    def close(self) -> None: ...


class SingleRunTrainer(ABC):
    """Base class of a `Trainer` that holds one run, and cannot resume it exactly."""

    warm_up_iterations, works_ahead, reports_tables = 0, False, False

    def __init__(self, run: Run, allocation: Allocation) -> None:
        self.run, self.allocation = run, allocation
        self.inexact: dict[str, str | None] = {}
        self.notes: list[str] = []

    def is_movable(self) -> bool:
        return False

    def copy_run(self, source: str, run: Run) -> None:
        raise NotImplementedError("the trial has only one run")

    def drop(self, keys: Collection[str]) -> None:
        if keys:
            self.close()

    @abstractmethod
    def close(self) -> None: ...
