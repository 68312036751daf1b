"""What the driver asks of a trial, and the faults that come back."""

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from packtune.engines.trainer import Allocation
from packtune.errors import describe_error
from packtune.hyperparameters.values import format_size, parse_size
from packtune.search_spaces.configs import Run, RunEnv
from packtune.search_spaces.schema.sections import FinalEvaluation, Recovery, Stop
from packtune.secret_values import Mask
from packtune.store.files.ownership import FolderKey
from packtune.store.folder import Folder
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import Progress, has_stopped
from packtune.store.tournament import Pairing


class EvaluationRequest(NamedTuple):
    """Asks for a run's final evaluation when it stops and, with `at_pauses`, at each pause too."""

    settings: FinalEvaluation
    settings_id: str
    at_pauses: bool


class Cutoffs(NamedTuple):
    """Prunes a run whose `column` of history, times `sign`, is below a bar as it passes its steps.

    The trial applies this by itself, so a run that goes on never pauses.
    """

    column: str
    sign: int
    bars: tuple[tuple[int, float], ...]

    def missed_at(self, before: Any, steps: Any, values: Any) -> Any:
        """The steps of a bar that was missed in the iteration from `before` to `steps`, or 0.

        Takes numbers or arrays. A value of NaN misses none.
        """
        missed = (
            at * ((before < at) & (at <= steps) & (self.sign * values < bar))
            for at, bar in self.bars
        )
        return functools.reduce(np.maximum, missed, 0 * steps)


@dataclass(frozen=True)
class Job:
    """A request to train `run` until `stop`, `pause_at` steps or `pause_after` iterations.

    A run that has a checkpoint resumes from it.
    """

    run: Run
    stop: Stop
    pause_at: int | None = None
    start_from: str | None = None
    """The folder of an exported policy, whose weights a new run begins with."""
    padded_size: int = 0
    """The stack size that a run must keep once it has begun on a GPU."""
    deaths: int = 0
    """How many workers have died while training it."""
    notes: tuple[str, ...] = ()
    new_envs: bool = False
    """Whether to build the envs afresh, rather than take them from the checkpoint."""
    evaluation: EvaluationRequest | None = None
    extended_to: int | None = None
    pause_after: int | None = None
    on_pause: "PauseHook | None" = None
    step_budget: int | None = None
    """The budget that a user's own trainer is told. In a rerun it differs from `stop`."""
    cutoffs: Cutoffs | None = None

    def pauses(self, run: Progress | RunRecord) -> Any:
        """Whether a run has come to this job's pause. Gives an array for arrays."""
        at, after = self.pause_at or math.inf, self.pause_after or math.inf
        return (run.steps >= at) | (run.iterations >= after)

    def is_on_course(self, record: RunRecord) -> bool:
        """Whether a stored record followed this job's schedule so far, so the job can resume it."""
        if not self.run.config.schedule:
            return True
        ours = [change._asdict() for change in self.run.config.schedule]
        wanted, followed = (
            [(c["iteration"], c["values"]) for c in changes if c["iteration"] < record.iterations]
            for changes in (ours, record.schedule)
        )
        return wanted == followed and record.iterations <= (self.pause_after or math.inf)

    def lacks_evaluation(self, record: RunRecord) -> bool:
        """Whether a run that has reached this job's stop or pause has yet to be evaluated there."""
        if not (wanted := self.evaluation) or record.evaluation(wanted.settings_id):
            return False
        if self.pause_at and any(each["steps"] >= self.pause_at for each in record.evaluations):
            return False
        return wanted.at_pauses or has_stopped(self.stop, record)


class Continuation(NamedTuple):
    """How a paused run goes on: under `job`, and as an exact copy of the run `copy_of`, if any."""

    job: Job
    copy_of: str | None = None


class PauseHook(Protocol):
    """Takes a search method's decision inside a trial, so that paused runs need not leave it.

    It only saves time: where a trial lacks some of the runs, the driver takes the same decision.
    It travels with the jobs, so it must pickle.
    """

    def up_to_date(self, jobs: Sequence[Job], folder: Folder) -> list[Job]:
        """These jobs as they are after the decisions that an earlier trial may have stored."""

    def can_decide(self, jobs: Sequence[Job]) -> bool:
        """Whether a decision is due now that these jobs have paused, and needs no other runs."""

    def decide(
        self, jobs: Sequence[Job], records: Sequence[RunRecord], folder: Folder
    ) -> list[Continuation]:
        """Take the decision, store it in the folder, and say how each job's run goes on."""


def halves(jobs: Sequence[Job]) -> list[tuple[Job, ...]]:
    """Split jobs alternately into two groups, one for each trial. An empty group is left out."""
    return [tuple(half) for half in (jobs[::2], jobs[1::2]) if half]


JobSource = Callable[[Set[str]], list[Job]]
"""Returns new jobs, given the keys of the runs that are still queued or training."""


def once(jobs: list[Job]) -> JobSource:
    """A source that gives these jobs and then no more."""
    left = [jobs]
    return lambda busy: left.pop() if left else []


class GameRules(NamedTuple):
    """`sides` are the agents that win or lose together. No game lasts over `max_steps`."""

    sides: Sequence[Sequence[int]]
    max_steps: int


class MatchesWanted(NamedTuple):
    """A request to play some matches of one game. `runs` has those of the players, by name."""

    env: RunEnv
    rules: GameRules
    runs: Mapping[str, Run]
    pairings: tuple[Pairing, ...]

    def only(self, pairings: Sequence[Pairing]) -> "MatchesWanted":
        names = sorted(self.runs.keys() & {name for each in pairings for name in each[1:]})
        return self._replace(runs={n: self.runs[n] for n in names}, pairings=tuple(pairings))


@dataclass(frozen=True)
class TrialSpec:
    """All that a trial's actor needs to know: its jobs, its resources and where to save.

    `allowance` bounds each checkpoint and video, in bytes. `gpus` is the sum of the trial's
    shares. With `measure`, the trial is only timed, and nothing is kept. `lease` is the token of
    the driver's lease, and `driver_code` has the hashes of the user's code that only it has loaded.
    With `keeps_every_policy`, a run that has not finished saves its policy too. `key`, `mask`
    and `is_trusted` are those of the driver's `Folder`. A trial with `matches` has no jobs.
    """

    jobs: tuple[Job, ...]
    allocation: Allocation
    location: str
    recovery: Recovery
    allowance: int
    gpus: float = 0.0
    measure: bool = False
    tensorboard: bool = False
    keeps_every_policy: bool = False
    sweep_id: str | None = None
    lease: str | None = None
    driver_code: Mapping[str, str] = field(default_factory=dict)
    key: FolderKey | None = None
    mask: Mask = field(default_factory=Mask)
    is_trusted: bool = False
    matches: MatchesWanted | None = None


FaultKind = Literal["memory", "eviction", "death", "storage", "error"]


class TrialFault(Exception):
    """An error that ends a whole trial early. Its `kind` decides whether the driver retries."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message


_SIZE = r"([\d.]+ [KMG]iB)"
_FIGURES = (
    rf"Tried to allocate {_SIZE}",
    rf"{_SIZE} is allocated by PyTorch",
    rf"{_SIZE} is reserved by PyTorch but unallocated",
    rf"{_SIZE} allowed",
    rf"of which {_SIZE} is free",
)


def describe_shortage(error: BaseException) -> str:
    """Shorten torch's long out-of-memory message to what was needed and what the share allows."""
    found = [re.search(pattern, str(error)) for pattern in _FIGURES]
    asked, held, stranded, allowed, free = (parse_size(each[1]) if each else 0 for each in found)
    if not asked or not allowed:
        return describe_error(error)
    line = (
        f"out of GPU memory: it needed at least {format_size(held + asked)}, and its share allows "
        f"{format_size(allowed)}"
    )
    if held + stranded + asked <= allowed:
        return f"{line}, but other processes had left only {format_size(free)} of the card"
    if held + asked <= allowed:
        return f"{line}, of which {format_size(stranded)} lay in pieces too small to use"
    return line
