"""The contract of a `Trainer`: the object that an engine starts in a trial, and what it returns."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import FinalEvaluation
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
