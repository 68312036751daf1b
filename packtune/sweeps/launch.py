"""What the parts of the driver share during one launch, and what they need of their caller."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Protocol, TextIO

from packtune.cluster.connection import Cluster
from packtune.cluster.embedded.watchdog import RayWatch
from packtune.process_state import Interruption
from packtune.resources.costs import TrialCost
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.locking import Lease
from packtune.store.folder import Folder
from packtune.store.log import Log
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.scheduling.device_choices import DeviceChoices
from packtune.worker.jobs import Job


class ProgressDisplay(Protocol):
    """Shows a launch's progress. `cli.frontend.Progress` draws it on a terminal."""

    def say(self, message: str) -> None:
        """Print a message for the user at once."""

    def recall(self, runs: Iterable[Run], records: Mapping[str, RunRecord], planned: int) -> None:
        """Add the runs that earlier launches trained. The search asks for `planned` in all."""

    def expect(self, jobs: Iterable[Job]) -> None:
        """Mark the runs of these jobs as waiting."""

    def update(self, runs: Mapping[str, Mapping[str, Any]]) -> None:
        """Set any of `RunRecord.PROGRESS` for the runs with these keys."""

    def show(self, trials: int, waits: Callable[[], list[str]]) -> None:
        """Redraw if it is time to. `waits` describes what the queued trials are waiting for."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Frontend:
    """The callbacks by which a launch reports, so that the driver knows no terminal or tracker."""

    open_progress: Callable[[TextIO, Spec], ProgressDisplay]
    """Creates the display, given the screen."""
    trackers: Callable[
        [Spec, Folder, Mapping[str, RunRecord], Log, Callable[[str], None]],
        AbstractContextManager[None],
    ]
    """Opens a block in which runs are sent to trackers. It is given the records so far."""


@dataclass
class Launch:
    """The state of one `run` of a folder, from lock to exit.

    `costs` gathers the measured cost of each shape of run, for `num_gpus: auto`. `driver_code` has
    the hashes of the user's code that only the driver loads. `ray_watch` is set once an embedded
    Ray is started.
    """

    prepared: PreparedSweep
    ledger: Ledger
    cluster: Cluster
    progress: ProgressDisplay
    interruption: Interruption
    lease: Lease
    driver_code: dict[str, str]
    devices: DeviceChoices
    log: Log
    costs: dict[str, TrialCost] = field(default_factory=dict)
    has_explained_auto: bool = False
    ray_watch: RayWatch | None = None

    def raise_if_ray_died(self) -> None:
        if self.ray_watch:
            self.ray_watch.raise_if_dead()
