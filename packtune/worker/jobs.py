"""What the driver asks of a trial, and the faults that come back."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from packtune.engines.base import Allocation
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Recovery, Stop
from packtune.store.records import RunRecord


class FromCheckpoint(NamedTuple):
    """Start with the weights and optimiser of the run with this key, in the same folder."""

    key: str


class FromPolicy(NamedTuple):
    """Start with the policy that `export` wrote to this folder."""

    location: str


@dataclass(frozen=True)
class Job:
    """A request to train `run` until `stop`, or until `pause_at` steps.

    A run with a checkpoint resumes from it. One without begins at `start_from`, or untrained.
    `padded_size` is the stack size that a run must keep once it has begun on a GPU. `deaths` counts
    the workers that have died while training it. With `new_envs`, the envs are built afresh and not
    taken from the checkpoint.
    """

    run: Run
    stop: Stop
    pause_at: int | None = None
    start_from: FromCheckpoint | FromPolicy | None = None
    padded_size: int = 0
    deaths: int = 0
    notes: tuple[str, ...] = ()
    new_envs: bool = False

    def pauses(self, record: RunRecord) -> bool:
        """Whether the run has reached `pause_at`."""
        return self.pause_at is not None and record.steps >= self.pause_at


def halves(jobs: Sequence[Job]) -> list[tuple[Job, ...]]:
    """Split jobs alternately into two groups, one for each trial. An empty group is left out."""
    return [tuple(half) for half in (jobs[::2], jobs[1::2]) if half]


JobSource = Callable[[Set[str]], list[Job]]
"""Returns new jobs, given the keys of the runs that are still queued or training."""


def once(jobs: list[Job]) -> JobSource:
    """A source that gives these jobs and then no more."""
    left = [jobs]
    return lambda busy: left.pop() if left else []


@dataclass(frozen=True)
class TrialSpec:
    """All that a trial's actor needs to know: its jobs, its resources and where to save.

    `allowance` bounds each checkpoint and policy, in bytes. `gpus` is the sum of the trial's
    shares. With `measure`, the trial is only timed, and nothing is kept. `lease` is the token of
    the driver's lease, and `driver_code` has the hashes of the user's code that only it has loaded.
    """

    jobs: tuple[Job, ...]
    allocation: Allocation
    location: str
    recovery: Recovery
    allowance: int
    gpus: float = 0.0
    measure: bool = False
    tensorboard: bool = False
    sweep_id: str | None = None
    lease: str | None = None
    driver_code: Mapping[str, str] = field(default_factory=dict)


FaultKind = Literal["memory", "eviction", "death", "storage", "error"]


class TrialFault(Exception):
    """Ends a whole trial early. Its `kind` decides whether the driver tries again."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message
