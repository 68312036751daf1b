"""What the driver asks of a trial, and the faults that come back."""

from dataclasses import dataclass
from typing import Literal

from packtune.analysis.records import Status
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Recovery, Stop
from packtune.sweeps.engines.base import Site


@dataclass(frozen=True)
class Job:
    """Train `run` until `stop`, from its checkpoint if it has one.

    `lanes` is the stack size in which it must go on, where it has begun on a GPU.
    """

    run: Run
    stop: Stop
    status_at_stop: Status = "finished"
    lanes: int = 0
    deaths: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Order:
    """`gpus` is the sum of the trial's shares. With `measure`, it is timed and nothing is kept."""

    jobs: tuple[Job, ...]
    site: Site
    location: str
    recovery: Recovery
    checkpoint_allowance: int
    gpus: float = 0.0
    measure: bool = False


FaultKind = Literal["memory", "death", "storage", "error"]


class TrialFault(Exception):
    """Why a whole trial ended early. An `error` would only happen again."""

    def __init__(self, kind: FaultKind, message: str) -> None:
        super().__init__(kind, message)
        self.kind, self.message = kind, message
