"""One round of trials, and what follows each one's end. Tune calls this; this never calls Tune."""

import time
from dataclasses import dataclass, field
from typing import Any

from packtune.errors import SweepError
from packtune.resources.bundles import itemise
from packtune.resources.nodes import Node, with_accelerator
from packtune.resources.planner import Planner
from packtune.resources.sizing import Cost
from packtune.sweeps.admission import Admission, Ticket
from packtune.sweeps.cluster import Cluster
from packtune.sweeps.environment import Interruption
from packtune.sweeps.jobs import Job, JobSource, TrialFault
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.preparation import Prepared
from packtune.sweeps.progress import Progress
from packtune.sweeps.ticketing import Ticketing

_NODES_SECONDS = 2.0
# An actor takes a few seconds to start; longer than this, and Ray is likely short of something.
_PENDING_SECONDS = 15.0
# Dividing a trial costs checkpoints and two starts, so it pays only with this long still to go.
_DIVIDE_SECONDS = 2.0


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
    """`source` is asked again whenever a trial has ended."""

    def __init__(self, launch: Launch, jobs: list[Job], source: JobSource) -> None:
        self._launch, self._source, self._spec = launch, source, launch.prepared.spec
        self._nodes, self._nodes_due = launch.cluster.nodes(), time.monotonic() + _NODES_SECONDS
        self._admission = Admission(self._usable(self._nodes), self._spec.packing)
        self._busy: set[str] = set()
        self._pending: dict[str, float] = {}
        self._divisible: set[str] = set()
        self._asked: set[str] = set()
        self._dividing: str | None = None
        self._held: list[Job] = []
        self._measuring: set[str] = set()
        self._tried = set(launch.costs)
        self.error: SweepError | None = None
        self._accept(jobs)

    @property
    def halted(self) -> bool:
        return self._launch.interruption.requested or self.error is not None

    @property
    def finished(self) -> bool:
        return self.halted or self._admission.idle

    @property
    def keeps_idle_actors(self) -> bool:
        """Whether a trial that has done its work should wait, rather than end.

        Tune hands an actor on only to a trial that already waits for one, and a new actor costs
        seconds. So it waits while a next trial is queued, or may yet come of a later stage or of
        dividing a stack.
        """
        in_stages = self._spec.search.method == "optuna" or self._spec.held_out_seeds or self._held
        expected = in_stages or self._admission.has_waiting or self._divisible
        return bool(expected) and not self._pending and not self.finished

    def _ticketing_now(self) -> Ticketing:
        launch, prepared = self._launch, self._launch.prepared
        # Work waits for a kind of node that is away, rather than be skipped or go to the CPU.
        nodes = self._usable(self._nodes + launch.cluster.departed(self._nodes))
        planner = Planner(nodes, prepared.facts, self._spec.packing, launch.costs)
        env = launch.cluster.as_workers_find(prepared.env)
        return Ticketing(prepared, planner, env, launch.ledger.folder.location)

    def _usable(self, nodes: list[Node]) -> list[Node]:
        return with_accelerator(nodes, self._spec.packing.accelerator)

    def _accept(self, jobs: list[Job]) -> None:
        """Jobs are held while any shape is measured. A skipped one ends at once, which can call
        for yet more."""
        self._ticketing = self._ticketing_now()
        while not self.halted:
            self._launch.progress.expect(jobs)
            self._busy.update(job.run.key for job in jobs)
            self._held += jobs
            for shape, ticket in self._ticketing.for_measuring(jobs).items():
                if shape not in self._tried:
                    self._admission.add(ticket)
                    self._measuring.add(shape)
                    self._tried.add(shape)
            if not self._measuring:
                (tickets, skipped), self._held = self._ticketing.for_training(self._held), []
                for ticket in tickets:
                    self._admission.add(ticket)
                for job, reason in skipped:
                    self._skip(job, reason)
            if self.halted or not (jobs := self._source(self._busy)):
                return

    def _skip(self, job: Job, reason: str) -> None:
        """A run that has trained elsewhere keeps its results, and the sweep stays unfinished."""
        record = self._launch.ledger.records.get(job.run.key)
        if record and record.iterations:
            self.error = SweepError(f"run {job.run.run_id} cannot go on here: {reason}")
        else:
            self._settle(job, status="skipped", error=reason)

    def _settle(self, job: Job, **facts: Any) -> None:
        self._launch.ledger.settle(job.run, job.notes, simulated=self._ticketing.simulated, **facts)
        self._launch.progress.update({job.run.key: {"status": facts["status"]}})
        self._busy.discard(job.run.key)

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
        if trial_id not in self._admission.admitted:
            return  # Tune shows a trial's last result once more.
        if "cost" in report:
            shape = self._admission.admitted[trial_id].order.jobs[0].run.config.shape
            self._launch.costs[shape] = report["cost"]
        else:
            self._admission.correct(trial_id, report["actors"])
            self._launch.progress.update(report["runs"])
            self._heard_from(trial_id)
            # Only on one machine's CPUs is a run sure to be the same in any trial.
            movable = len(self._nodes) == 1 and not self._admission.admitted[trial_id].order.gpus
            if movable and report["divisible_seconds"] > _DIVIDE_SECONDS:
                self._divisible |= {trial_id} - self._asked

    def _heard_from(self, trial_id: str) -> None:
        """What it said last is out of date, and if it was asked to divide, it has answered."""
        self._divisible.discard(trial_id)
        if self._dividing == trial_id:
            self._dividing = None

    def should_divide(self, trial_id: str) -> bool:
        """Whether a stack should now hand its runs over, so that half of them get an idle core.

        A trial is asked once: one that cannot resume exactly goes on as it is.
        """
        if trial_id not in self._divisible or self._dividing or self.halted:
            return False
        if not self._admission.has_room_for(self._admission.admitted[trial_id].bill):
            return False
        self._asked.add(trial_id)
        self._dividing = trial_id
        return True

    def ended(self, trial_id: str, fault: TrialFault | None) -> None:
        """The trial's work is over. Its actor may die later, which is then of no concern."""
        self._pending.pop(trial_id, None)
        self._heard_from(trial_id)
        if trial_id not in self._admission.admitted:
            return
        ticket = self._admission.release(trial_id)
        if fault:
            self._look_at_nodes()
        try:
            if ticket.order.measure:
                # A shape whose measuring failed is sized by estimate; its runs will show the cause.
                self._measuring.discard(ticket.order.jobs[0].run.config.shape)
            elif fault and fault.kind == "storage":
                raise SweepError(fault.message)
            else:
                self._follow_up(trial_id, ticket, fault)
            self._accept([])
        except SweepError as error:
            self.error = self.error or error

    def _follow_up(self, trial_id: str, ticket: Ticket, fault: TrialFault | None) -> None:
        launch = self._launch
        records = [launch.ledger.refresh(job.run) for job in ticket.order.jobs]
        # A record that this trial did not write is from before, so its job is still to do.
        done = {r.key: r for r in records if r and r.trial_id == trial_id and r.ended}
        launch.progress.update({key: {"status": record.status} for key, record in done.items()})
        self._busy -= done.keys()
        unfinished = [job for job in ticket.order.jobs if job.run.key not in done]
        if not unfinished or self.halted:
            return
        if not fault:
            handed_over = unfinished if trial_id in self._asked else []
            for half in self._ticketing.in_halves(ticket, handed_over):
                self._admission.add(half)
            return
        tickets = self._ticketing.for_retrying(ticket, unfinished, fault)
        launch.progress.say(f"a trial stopped: {fault.message}" + "; retrying" * bool(tickets))
        for again in tickets:
            self._admission.add(again)
        for job in () if tickets else unfinished:
            self._settle(job, status="failed", error=fault.message, ended=time.time())

    def _look_at_nodes(self) -> None:
        self._nodes_due = time.monotonic() + _NODES_SECONDS
        if (nodes := self._launch.cluster.nodes()) != self._nodes:
            self._nodes = nodes
            self._admission.set_nodes(self._usable(nodes))
            self._ticketing = self._ticketing_now()

    def tick(self) -> None:
        if time.monotonic() >= self._nodes_due:
            self._look_at_nodes()
        self._launch.progress.show(len(self._admission.admitted), self._waits)

    def _waits(self) -> list[str]:
        lines = self._admission.waits()
        growing = any(node.expected for node in self._nodes)
        for trial_id, since in list(self._pending.items())[:3]:
            if time.monotonic() - since > _PENDING_SECONDS:
                bill = self._admission.admitted[trial_id].bill
                needs = [itemise(bill, "CPU")] + [itemise(bill, "GPU")] * any(b.gpus for b in bill)
                what = "the autoscaler to add a node" if growing else "Ray to place or start it"
                lines.append(
                    f"trial {trial_id} waits for {what}: it needs {' and '.join(needs)}; "
                    f"Ray has {self._launch.cluster.free()} free"
                )
        return lines
