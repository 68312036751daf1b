"""What the driver asks Ray to run, and the contract by which Tune's loop asks for it."""

from dataclasses import dataclass
from typing import Any, Protocol

from packtune.resources.bundles import Bundles
from packtune.worker.jobs import TrialFault, TrialSpec


@dataclass(frozen=True)
class TrialRequest:
    """A trial that has not started: what its actor will be told, and what Ray must reserve."""

    trial_spec: TrialSpec
    bundles: Bundles
    accelerator: str | None = None


class TrialSource(Protocol):
    """Gives Tune its trials, and hears what becomes of them. `Dispatcher` is the one there is."""

    @property
    def halted(self) -> bool:
        """Whether every trial should save and stop now."""

    @property
    def finished(self) -> bool:
        """Whether there will be no more trials."""

    @property
    def keeps_idle_actors(self) -> bool:
        """Whether a trial that has done its work should wait, so that its actor can be reused."""

    def admit(self, trial_id: str) -> TrialRequest | None:
        """The trial to start under this id, if one fits now."""

    def started(self, trial_id: str) -> None: ...

    def reported(self, trial_id: str, report: dict[str, Any]) -> None: ...

    def should_divide(self, trial_id: str) -> bool:
        """Whether a trial should hand its runs back, so that they can be split over two."""

    def ended(self, trial_id: str, fault: TrialFault | None) -> None: ...

    def tick(self) -> None:
        """Called at each turn of Tune's loop."""
