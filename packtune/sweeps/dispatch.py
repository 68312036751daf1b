"""Jobs -> trials, and what follows each trial's end. Tune calls this; nothing here calls Tune."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from packtune.errors import SweepError
from packtune.resources.bundles import ONE, itemise
from packtune.resources.occupancy import Occupancy
from packtune.resources.planner import Planner, Trial
from packtune.resources.sizing import Cost, has_real_gpus, is_auto
from packtune.search_spaces.configs import Run
from packtune.search_spaces.values import parse_size
from packtune.sweeps.admission import Admission, Ticket
from packtune.sweeps.cluster import Cluster
from packtune.sweeps.engines.base import Site
from packtune.sweeps.environment import Interruption
from packtune.sweeps.jobs import Job, Order, TrialFault
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.preparation import Prepared
from packtune.sweeps.progress import Progress
from packtune.sweeps.retries import retries

MEASURED_STACK = 16
_NODES_SECONDS = 2.0
# An actor takes a few seconds to start; longer than this, and Ray is likely short of something.
_PENDING_SECONDS = 20.0


@dataclass
class Launch:
    """What the rounds of one launch share. `costs` gathers the measured cost of each shape."""

    prepared: Prepared
    ledger: Ledger
    cluster: Cluster
    progress: Progress
    interruption: Interruption
    costs: dict[str, Cost] = field(default_factory=dict)


class Dispatcher:
    """`more_jobs` is asked again whenever a trial has ended."""

    def __init__(self, launch: Launch, jobs: list[Job], more_jobs: Callable[[], list[Job]]) -> None:
        self._launch, self._more_jobs = launch, more_jobs
        self._nodes, self._nodes_due = launch.cluster.nodes(), time.monotonic() + _NODES_SECONDS
        self._admission = Admission(self._nodes)
        self._pending: dict[str, float] = {}
        self._unmeasured: list[Job] = []
        self._measuring: set[str] = set()
        self.error: SweepError | None = None
        self._accept(jobs)

    @property
    def halted(self) -> bool:
        return self._launch.interruption.requested or self.error is not None

    @property
    def finished(self) -> bool:
        return self.halted or self._admission.idle

    @property
    def _planner(self) -> Planner:
        prepared = self._launch.prepared
        return Planner(self._nodes, prepared.facts, prepared.spec.packing, self._launch.costs)

    def _accept(self, jobs: list[Job]) -> None:
        """Skipped runs end at once, and their end can call for yet more jobs."""
        while jobs:
            self._launch.progress.expect(jobs)
            self._unmeasured += jobs
            self._measure_new_shapes(jobs)
            self._queue_measured()
            jobs = self._more_jobs()

    def _measure_new_shapes(self, jobs: list[Job]) -> None:
        shapes: dict[str, list[Job]] = {}
        for job in jobs:
            config = job.run.config
            if is_auto(config, self._nodes) and not config.refusals:
                shapes.setdefault(config.shape, []).append(job)
        for shape, members in shapes.items():
            # One run alone gets a whole card whatever it costs.
            if shape in self._launch.costs or shape in self._measuring or len(jobs) == 1:
                continue
            for trial in self._planner.plan([members[0].run]).trials:
                sample = members[: MEASURED_STACK if trial.config.engine == "fused" else 1]
                ticket = self._ticket(trial, sample)
                self._admission.add(replace(ticket, order=replace(ticket.order, measure=True)))
                self._measuring.add(shape)

    def _queue_measured(self) -> None:
        if self._measuring:
            return
        by_lanes: dict[int, dict[str, Job]] = {}
        for job in self._unmeasured:
            by_lanes.setdefault(job.lanes * has_real_gpus(self._nodes), {})[job.run.key] = job
        self._unmeasured = []
        for lanes, jobs in by_lanes.items():
            planner = self._planner
            if lanes:
                packing = planner.packing.model_copy(update={"max_stack": lanes})
                planner = replace(planner, packing=packing)
            plan = planner.plan([job.run for job in jobs.values()])
            for run, refusal in plan.skipped:
                self._skip(run, refusal.reason)
            for trial in plan.trials:
                self._admission.add(self._ticket(trial, [jobs[run.key] for run in trial.runs]))

    def _skip(self, run: Run, reason: str) -> None:
        """A run that has trained elsewhere keeps its results, and the sweep stays unfinished."""
        record = self._launch.ledger.records.get(run.key)
        if record and record.iterations:
            self.error = SweepError(f"run {run.run_id} cannot go on here: {reason}")
        else:
            self._settle(Job(run, self._launch.prepared.spec.stop), "skipped", reason)

    def _settle(self, job: Job, status: str, reason: str) -> None:
        simulated = any(node.simulated for node in self._nodes)
        ended = time.time() if status == "failed" else None
        self._launch.ledger.settle(
            job.run, job.notes, status=status, error=reason, ended=ended, simulated=simulated
        )
        self._launch.progress.update({job.run.key: {"status": status}})

    def _ticket(self, trial: Trial, jobs: Sequence[Job]) -> Ticket:
        prepared, spec = self._launch.prepared, self._launch.prepared.spec
        simulated = any(node.simulated for node in self._nodes)
        site = Site(prepared.env, prepared.facts, trial.share, simulated, jobs[0].lanes)
        shares = sum(bundle.gpus for bundle in self._planner.trial(trial.runs, trial.share).bill)
        allowance = parse_size(spec.recovery.checkpoint_disk) // prepared.most_runs
        location = self._launch.ledger.folder.location
        order = Order(tuple(jobs), site, location, spec.recovery, allowance, shares / ONE)
        return Ticket(order, trial.bill)

    def admit(self, trial_id: str) -> Ticket | None:
        ticket = self._admission.admit(trial_id)
        if ticket:
            self._pending[trial_id] = time.monotonic()
        elif not self._admission.admitted:
            self.tick()  # Tune takes no steps while it has no trial.
        return ticket

    def started(self, trial_id: str) -> None:
        self._pending.pop(trial_id, None)

    def reported(self, trial_id: str, report: dict[str, Any]) -> None:
        if "cost" in report:
            shape = self._admission.admitted[trial_id].order.jobs[0].run.config.shape
            self._launch.costs[shape] = report["cost"]
        else:
            self._admission.correct(trial_id, report["actors"])
            self._launch.progress.update(report["runs"])

    def ended(self, trial_id: str, fault: TrialFault | None) -> None:
        self._pending.pop(trial_id, None)
        ticket = self._admission.release(trial_id)
        try:
            if ticket.order.measure:
                # A shape whose measuring failed is sized by estimate; its runs will show the cause.
                self._measuring.discard(ticket.order.jobs[0].run.config.shape)
                self._queue_measured()
            elif fault and fault.kind == "storage":
                raise SweepError(fault.message)
            else:
                self._follow_up(trial_id, ticket, fault)
            if not self.halted:
                self._accept(self._more_jobs())
        except SweepError as error:
            self.error = self.error or error

    def _follow_up(self, trial_id: str, ticket: Ticket, fault: TrialFault | None) -> None:
        order, launch = ticket.order, self._launch
        records = [launch.ledger.refresh(job.run) for job in order.jobs]
        # A record that this trial did not write is from before, so its job is still to do.
        done = {r.key: r for r in records if r and r.trial_id == trial_id and r.ended}
        launch.progress.update({key: {"status": record.status} for key, record in done.items()})
        unfinished = [job for job in order.jobs if job.run.key not in done]
        if not fault or not unfinished or self.halted:
            return
        allowed, tickets = order.recovery.retries, []
        for retry in retries(unfinished, order.site.share, fault, allowed):
            trial = self._planner.trial([job.run for job in retry.jobs], retry.share)
            if fault.kind == "death":
                trial = replace(trial, bill=ticket.bill)
            elif not Occupancy(self._nodes).fits(trial.bill):
                break
            tickets.append(self._ticket(trial, retry.jobs))
        launch.progress.say(f"a trial stopped: {fault.message}" + "; retrying" * bool(tickets))
        for again in tickets:
            self._admission.add(again)
        for job in () if tickets else unfinished:
            self._settle(job, "failed", fault.message)

    def tick(self) -> None:
        now = time.monotonic()
        if now >= self._nodes_due:
            self._nodes_due = now + _NODES_SECONDS
            if (nodes := self._launch.cluster.nodes()) != self._nodes:
                self._nodes = nodes
                self._admission.set_nodes(nodes)
        self._launch.progress.show(len(self._admission.admitted), self._waits)

    def _waits(self) -> list[str]:
        lines = self._admission.waits()
        for trial_id, since in list(self._pending.items())[:3]:
            if time.monotonic() - since > _PENDING_SECONDS:
                bill = self._admission.admitted[trial_id].bill
                needs = [itemise(bill, "CPU")] + [itemise(bill, "GPU")] * any(b.gpus for b in bill)
                lines.append(
                    f"trial {trial_id} waits for Ray to place or start it: it needs "
                    f"{' and '.join(needs)}; Ray has {self._launch.cluster.free()} free"
                )
        return lines
