"""What the driver asks of a trial, and the faults that come back."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass
from typing import Literal

from packtune.analysis.records import RunRecord
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Recovery, Stop
from packtune.sweeps.engines.base import Site


@dataclass(frozen=True)
class Job:
    """Train `run` until `stop`, or until `pause_at` steps, from its checkpoint if it has one.

    `lanes` is the stack size in which it must go on, where it has begun on a GPU.
    """

    run: Run
    stop: Stop
    pause_at: int | None = None
    lanes: int = 0
    deaths: int = 0
    notes: tuple[str, ...] = ()

    def pauses(self, record: RunRecord) -> bool:
        return self.pause_at is not None and record.steps >= self.pause_at


def halves(jobs: Sequence[Job]) -> list[tuple[Job, ...]]:
    return [tuple(half) for half in (jobs[::2], jobs[1::2]) if half]


JobSource = Callable[[Set[str]], list[Job]]
"""Gives new jobs, when told which runs still wait or train."""


def once(jobs: list[Job]) -> JobSource:
    left = [jobs]
    return lambda busy: left.pop() if left else []


@dataclass(frozen=True)
class Order:
    """`allowance` bounds each checkpoint and policy, in bytes. `gpus` is the sum of the trial's
    shares. With `measure`, the trial is timed and nothing is kept."""

    jobs: tuple[Job, ...]
    site: Site
    location: str
    recovery: Recovery
    allowance: int
    gpus: float = 0.0
    measure: bool = False
    tensorboard: bool = False


FaultKind = Literal["memory", "death", "storage", "error"]


class TrialFault(Exception):
    """Why a whole trial ended early. An `error` would only happen again."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message
