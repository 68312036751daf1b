"""What the parts of the driver share during one launch, and what they need of their caller."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol, TextIO

from packtune.cluster.connection import Cluster
from packtune.process import Interruption
from packtune.resources.sizing import TrialCost
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Spec
from packtune.store.folder import Folder
from packtune.store.records import RunRecord
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.prepared import PreparedSweep
from packtune.worker.jobs import Job


class ProgressDisplay(Protocol):
    """Shows a launch's progress. `cli.progress.Progress` draws it on a terminal."""

    def say(self, message: str) -> None: ...

    def recall(self, runs: Iterable[Run], records: Mapping[str, RunRecord]) -> None:
        """Take in what earlier launches did."""

    def expect(self, jobs: Iterable[Job]) -> None:
        """These jobs now wait."""

    def update(self, runs: Mapping[str, Mapping[str, Any]]) -> None:
        """Take in runs' `status`, `steps` and `score`, by their keys."""

    def show(self, trials: int, waits: Callable[[], list[str]]) -> None:
        """Draw, if that is due. `waits` says what the waiting trials wait for."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Frontend:
    """How a launch reaches the user. Given this, the driver knows no terminal or tracker."""

    open_progress: Callable[[TextIO, list[str]], ProgressDisplay]
    """From the screen and the names of the searched parameters."""
    publish: Callable[[Spec, Folder, Iterable[str]], list[str]]
    """Called at the end with the keys of the runs that were trained. Returns warnings."""


@dataclass
class Launch:
    """One `run` of a folder, from lock to exit. `costs` gathers each shape's measured cost."""

    prepared: PreparedSweep
    ledger: Ledger
    cluster: Cluster
    progress: ProgressDisplay
    interruption: Interruption
    costs: dict[str, TrialCost] = field(default_factory=dict)
