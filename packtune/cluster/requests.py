"""The interface between the driver and Tune's loop: trial requests, and who supplies them."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

from packtune.resources.bundles import Bundles
from packtune.worker.jobs import TrialFault, TrialSpec


@dataclass(frozen=True)
class TrialRequest:
    """A trial that has not started: the spec for its actor, and the bundles to reserve."""

    trial_spec: TrialSpec
    bundles: Bundles
    accelerator: str | None = None

    @property
    def jax_share(self) -> int:
        """The share of a real card in which the main process's JAX has a part, or 0."""
        allocation, jobs = self.trial_spec.allocation, self.trial_spec.jobs
        has_card = self.bundles[0].gpus and not allocation.simulated
        in_processes = any(job.run.params.num_env_processes for job in jobs[:1])
        return allocation.share if has_card and not in_processes else 0

    def for_ray(self) -> list[dict[str, float]]:
        """The bundles as a placement group takes them.

        JAX keeps its first limit and its memory as long as its process lives, and Tune hands an
        actor on to any trial with equal bundles. So a JAX trial's share shows in its bundles, as a
        few bytes less.
        """
        main, *others = self.bundles
        if any(job.run.env.facts.uses_jax for job in self.trial_spec.jobs[:1]):
            main = replace(main, memory=main.memory - self.jax_share)
        return [bundle.for_ray(self.accelerator) for bundle in (main, *others)]


class TrialSource(Protocol):
    """Gives Tune its trials, and is told what becomes of them. `Dispatcher` implements it."""

    @property
    def halted(self) -> bool:
        """Whether every trial should save and stop now."""

    @property
    def finished(self) -> bool:
        """Whether there will be no more trials."""

    def admit(self, trial_id: str) -> TrialRequest | None:
        """The trial to start under this id, if one fits now."""

    def started(self, trial_id: str) -> None:
        """Called when Ray has placed the trial and its actor has started."""

    def reported(self, trial_id: str, report: dict[str, Any]) -> None:
        """Called with the progress, or the measured cost, that a trial sends after a step."""

    def should_divide(self, trial_id: str) -> bool:
        """Whether a trial should hand its runs back, so that they can be split over two."""

    def ended(self, trial_id: str, fault: TrialFault | None) -> None:
        """Called when a trial has done its work, or with the `fault` that ended it early."""

    def should_end(self, trial_id: str) -> bool:
        """Whether a trial that has done its work should end, or wait for its actor to be reused."""

    def tick(self) -> None:
        """Called at each turn of Tune's loop."""
