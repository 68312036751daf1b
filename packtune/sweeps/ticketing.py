"""Jobs -> tickets: the planner's trials, with all that their actors need."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from packtune.resources.bundles import ONE
from packtune.resources.occupancy import Occupancy
from packtune.resources.planner import Planner, Trial
from packtune.resources.sizing import has_real_gpus, is_auto
from packtune.sweeps.admission import Ticket
from packtune.sweeps.engines.base import Site
from packtune.sweeps.envs.source import EnvSource
from packtune.sweeps.jobs import Job, Order, TrialFault, halves
from packtune.sweeps.preparation import Prepared
from packtune.sweeps.retries import retries

MEASURED_STACK = 16


@dataclass(frozen=True)
class Ticketing:
    """`env` is the env as workers find it."""

    prepared: Prepared
    planner: Planner
    env: EnvSource
    location: str

    @property
    def simulated(self) -> bool:
        return any(node.simulated for node in self.planner.nodes)

    def for_training(self, jobs: Sequence[Job]) -> tuple[list[Ticket], list[tuple[Job, str]]]:
        """-> (tickets, jobs that cannot run, with the reason)."""
        by_lanes: dict[int, dict[str, Job]] = {}
        for job in jobs:
            by_lanes.setdefault(job.lanes * has_real_gpus(self.planner.nodes), {})[job.run.key] = (
                job
            )
        tickets, skipped = [], []
        for lanes, group in by_lanes.items():
            plan = replace(self.planner, lanes=lanes).plan([job.run for job in group.values()])
            skipped += [(group[run.key], refusal.reason) for run, refusal in plan.skipped]
            tickets += [self._ticket(t, [group[run.key] for run in t.runs]) for t in plan.trials]
        return tickets, skipped

    def for_measuring(self, jobs: Sequence[Job]) -> dict[str, Ticket]:
        """By shape, for each `auto` share. A lone run gets a whole card whatever it costs."""
        shapes: dict[str, list[Job]] = {}
        for job in jobs if len(jobs) > 1 else ():
            if is_auto(job.run.config, self.planner.nodes):
                shapes.setdefault(job.run.config.shape, []).append(job)
        return {
            shape: self._ticket(
                trial, members[: MEASURED_STACK if trial.config.stacks else 1], True
            )
            for shape, members in shapes.items()
            for trial in self.planner.plan([members[0].run]).trials
        }

    def for_retrying(self, ticket: Ticket, jobs: Sequence[Job], fault: TrialFault) -> list[Ticket]:
        """Empty where the jobs have failed."""
        order, tickets = ticket.order, []
        for retry in retries(jobs, order.site.share, fault, order.recovery.retries):
            trial = self.planner.trial([job.run for job in retry.jobs], retry.share)
            if fault.kind == "death":
                trial = replace(trial, bill=ticket.bill)
            elif not Occupancy(self.planner.nodes, self.planner.packing).fits(trial.bill):
                return []
            tickets.append(self._ticket(trial, retry.jobs))
        return tickets

    def in_halves(self, ticket: Ticket, jobs: Sequence[Job]) -> list[Ticket]:
        """With the same bill, so that they can take over its actor."""
        return [replace(ticket, order=replace(ticket.order, jobs=half)) for half in halves(jobs)]

    def _ticket(self, trial: Trial, jobs: Sequence[Job], measure: bool = False) -> Ticket:
        spec, asked = self.prepared.spec, self.planner.trial(trial.runs, trial.share).bill
        if trial.share and has_real_gpus(self.planner.nodes) and not measure:
            # So that a retry of some of these runs has the same shape.
            jobs = [replace(job, lanes=max(job.lanes, len(jobs))) for job in jobs]
        order = Order(
            jobs=tuple(jobs),
            site=Site(self.env, trial.share, self.simulated, jobs[0].lanes),
            location=self.location,
            recovery=spec.recovery,
            allowance=self.prepared.allowance,
            gpus=sum(bundle.gpus for bundle in asked) / ONE,
            measure=measure,
            tensorboard="tensorboard" in spec.loggers,
        )
        return Ticket(order, trial.bill, spec.packing.accelerator)
