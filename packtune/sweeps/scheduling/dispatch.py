"""Schedules one Tune experiment's trials. Tune calls this; this never calls Tune."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

from packtune.cluster.requests import TrialRequest
from packtune.errors import SweepError
from packtune.resources.bundles import itemise
from packtune.resources.machines.nodes import Node, with_accelerator
from packtune.resources.planner import Planner
from packtune.store.files.checksums import Damaged
from packtune.store.files.locking import LeaseLost
from packtune.sweeps.launch import Launch
from packtune.sweeps.scheduling.actor_reuse import (
    EqualBundles,
    IdleActors,
    OwnActors,
    needs_own_actor,
)
from packtune.sweeps.scheduling.auto import AutoPlacement
from packtune.sweeps.scheduling.requests import RequestBuilder
from packtune.sweeps.scheduling.trial_queue import TrialQueue
from packtune.sweeps.searches.registry import SEARCH_METHODS
from packtune.worker.jobs import Job, JobSource, TrialFault, halves

_NODES_SECONDS = 2.0
# An actor takes a few seconds to start; longer than this, and Ray is likely short of something.
_PENDING_SECONDS = 15.0
# Dividing a trial costs checkpoints and two starts, so it pays only with this long still to go.
_DIVIDE_SECONDS = 2.0


class Deadline(Protocol):
    """Holds an experiment to `search.seconds`."""

    def is_out_of_time(self) -> bool:
        """Whether all trials must stop now."""

    def is_too_late(self, jobs: Sequence[Job], trials: int) -> bool:
        """Whether to drop a trial that is about to start, as one of so many at once."""


class Dispatcher:
    """Decides which trial starts next and what follows when one ends.

    It asks `source` for more jobs each time. `TrialSource` says when Tune calls each method.
    """

    def __init__(
        self, launch: Launch, jobs: list[Job], source: JobSource, deadline: Deadline | None = None
    ) -> None:
        self._deadline = deadline
        self._launch, self._source, self._spec = launch, source, launch.prepared.spec
        self._nodes, self._nodes_due = launch.cluster.nodes(), time.monotonic() + _NODES_SECONDS
        self._queue = TrialQueue(self._usable(self._nodes), self._spec.packing)
        self._busy: set[str] = set()
        self._pending: dict[str, float] = {}
        self._divisible: set[str] = set()
        self._asked_to_divide: set[str] = set()
        self._dividing: str | None = None
        self._auto = AutoPlacement(launch)
        self._idle, self._equal, self._own = IdleActors(), EqualBundles(), OwnActors()
        self.error: SweepError | None = None
        self._accept(jobs)

    @property
    def halted(self) -> bool:
        is_out_of_time = bool(self._deadline and self._deadline.is_out_of_time())
        return self._launch.interruption.requested or bool(self.error) or is_out_of_time

    @property
    def finished(self) -> bool:
        return self.halted or self._queue.idle

    def should_end(self, trial_id: str) -> bool:
        """Whether a trial that has done its work should end, or keep its actor for another.

        It may keep it while another is queued, or while a later stage or the dividing of a stack
        may still produce one.
        """
        is_adaptive = SEARCH_METHODS[self._spec.search.method].is_adaptive
        in_stages = is_adaptive or self._spec.search.seconds or self._spec.held_out_seeds
        expected = in_stages or self._auto.held or self._queue.has_waiting or self._divisible
        waiting = [self._queue.admitted[each].bundles for each in self._pending]
        return self.finished or not expected or self._idle.release(trial_id, waiting)

    def read_stopped_trials(self) -> None:
        """After a halt, reload the records of the trials that were under way and have saved."""
        for request in self._queue.admitted.values():
            for job in request.trial_spec.jobs:
                self._launch.ledger.refresh(job.run)

    def _current_builder(self) -> RequestBuilder:
        launch, prepared = self._launch, self._launch.prepared
        # Plan for nodes that have left too, so that their work waits for them to come back rather
        # than be skipped or go to the CPU.
        nodes = self._usable(self._nodes + launch.cluster.departed(self._nodes))
        planner = Planner(nodes, self._spec.planned_packing, launch.costs)
        location = launch.ledger.folder.location
        return RequestBuilder(prepared, planner, location, launch.cluster.as_workers_find)

    def _usable(self, nodes: list[Node]) -> list[Node]:
        return with_accelerator(nodes, self._spec.packing.accelerator)

    def _accept(self, jobs: list[Job]) -> None:
        """Queue trials for these jobs, and for any more that the source then has.

        Jobs are held back while a shape is being measured. A job that cannot run ends at once.
        """
        self._builder = self._current_builder()
        while not self.halted:
            self._launch.progress.expect(jobs)
            self._busy.update(job.run.key for job in jobs)
            measuring = self._auto.hold(jobs, self._builder)
            training, skipped = self._builder.for_training(self._auto.release())
            for request in measuring + self._equal.for_all(training, self._usable(self._nodes)):
                self._queue.add(request)
            for job, reason in skipped:
                self._skip(job, reason)
            if self.halted or not (jobs := self._source(self._busy)):
                return

    def _skip(self, job: Job, reason: str) -> None:
        """Record that a job cannot run here. If its run has results, stop the sweep instead."""
        record = self._launch.ledger.records.get(job.run.key)
        if record and record.iterations and not self._has_finished(job):
            self.error = SweepError(f"run {job.run.run_id} cannot go on here: {reason}")
        else:
            self._settle(job, status="skipped", error=reason)

    def _has_finished(self, job: Job) -> bool:
        """Whether a job's run has finished already, as when the job only restores a lost policy."""
        ledger = self._launch.ledger
        return ledger.is_done(job) and ledger.records[job.run.key].status == "finished"

    def _settle(self, job: Job, **facts: Any) -> None:
        ledger = self._launch.ledger
        if not self._has_finished(job):
            ledger.settle(job.run, job.notes, simulated=self._builder.simulated, **facts)
        record = ledger.records[job.run.key]
        self._launch.progress.update({record.key: {"status": record.status, "error": record.error}})
        self._busy.discard(job.run.key)

    def admit(self, trial_id: str) -> TrialRequest | None:
        while (request := self._queue.admit(trial_id)) and self._is_too_late(request):
            keys = {job.run.key for job in self._queue.release(trial_id).trial_spec.jobs}
            self._launch.progress.update({key: {"status": "not started"} for key in keys})
            self._busy -= keys
            with self._halting_on_error():
                self._accept([])
        if not request:
            if not self._queue.admitted:
                self.tick()  # Tune takes no steps while it has no trial.
            return None
        self._pending[trial_id] = time.monotonic()
        folder = self._launch.ledger.folder
        trial_spec = replace(
            request.trial_spec,
            lease=self._launch.lease.token,
            driver_code=self._launch.driver_code,
            sweep_id=folder.sweep_id,
            key=folder.key,
            mask=folder.mask,
            is_trusted=folder.is_trusted,
        )
        return self._own.for_trial(replace(request, trial_spec=trial_spec))

    def _is_too_late(self, request: TrialRequest) -> bool:
        if not self._deadline or request.trial_spec.measure:
            return False
        return self._deadline.is_too_late(request.trial_spec.jobs, len(self._queue.admitted))

    def started(self, trial_id: str) -> None:
        self._idle.note_a_start()
        self._pending.pop(trial_id, None)

    def reported(self, trial_id: str, report: dict[str, Any]) -> None:
        if trial_id not in self._queue.admitted:
            return  # Tune shows a trial's last result once more.
        if self._queue.admitted[trial_id].trial_spec.measure:
            run = self._queue.admitted[trial_id].trial_spec.jobs[0].run
            self._auto.reported(run, report)
        else:
            self._queue.correct(trial_id, report["actors"])
            self._launch.progress.update(self._launch.ledger.folder.mask.data(report["runs"]))
            self._clear_dividing(trial_id)
            # Only on one machine's CPUs is a run sure to give the same results in any trial.
            movable = len(self._nodes) == 1 and not self._queue.admitted[trial_id].trial_spec.gpus
            if movable and report["divisible_seconds"] > _DIVIDE_SECONDS:
                self._divisible |= {trial_id} - self._asked_to_divide

    def _clear_dividing(self, trial_id: str) -> None:
        """Forget a trial's earlier offer to be divided, and any open request that it divide."""
        self._divisible.discard(trial_id)
        if self._dividing == trial_id:
            self._dividing = None

    def should_divide(self, trial_id: str) -> bool:
        """Whether a trial should give up its runs now, so that half of them get an idle core.

        A trial is asked once: one that cannot resume exactly goes on as it is.
        """
        if trial_id not in self._divisible or self._dividing or self.halted:
            return False
        if not self._queue.has_room_for(self._queue.admitted[trial_id].bundles):
            return False
        self._asked_to_divide.add(trial_id)
        self._dividing = trial_id
        return True

    def ended(self, trial_id: str, fault: TrialFault | None) -> None:
        """Free a trial's room, and retry or settle its runs. Later calls for it do nothing."""
        self._pending.pop(trial_id, None)
        self._clear_dividing(trial_id)
        if trial_id not in self._queue.admitted:
            return
        request = self._queue.release(trial_id)
        if fault:
            self._launch.raise_if_ray_died()
            self._refresh_nodes()
        elif not needs_own_actor(request):
            self._idle.add(trial_id, request.bundles)
        with self._halting_on_error():
            if request.trial_spec.measure:
                self._auto.ended(request.trial_spec.jobs[0].run)
            elif fault and fault.kind == "storage":
                raise SweepError(fault.message)
            else:
                self._follow_up(trial_id, request, fault)
            self._accept([])

    @contextlib.contextmanager
    def _halting_on_error(self) -> Iterator[None]:
        try:
            yield
        except (SweepError, Damaged) as error:
            self.error = self.error or SweepError(str(error))

    def _follow_up(self, trial_id: str, request: TrialRequest, fault: TrialFault | None) -> None:
        """Read what an ended trial wrote, and requeue or fail the runs that it left unfinished."""
        launch = self._launch
        records = [launch.ledger.refresh(job.run) for job in request.trial_spec.jobs]
        # A record that this trial did not write is from before, so its job is still to do.
        done = {r.key: r for r in records if r and r.trial_id == trial_id and r.ended}
        # One that has ended and still says that it runs has paused, at a rung or an exchange.
        statuses = {k: "waiting" if r.status == "running" else r.status for k, r in done.items()}
        launch.progress.update({key: {"status": status} for key, status in statuses.items()})
        self._busy -= done.keys()
        unfinished = [job for job in request.trial_spec.jobs if job.run.key not in done]
        if not unfinished or self.halted:
            return
        if not fault:
            handed_over = unfinished if trial_id in self._asked_to_divide else []
            # The halves keep the trial's bundles, so that they can reuse actors.
            for half in halves(handed_over):
                self._queue.add(replace(request, trial_spec=replace(request.trial_spec, jobs=half)))
            return
        requests = self._builder.for_retrying(request, unfinished, fault)
        outlook = "; retrying" if requests else ""
        message = launch.ledger.folder.mask.text(fault.message)
        launch.progress.say(f"a trial stopped: {message}{outlook}")
        for again in requests:
            self._queue.add(again)
        if not requests:
            for job in unfinished:
                self._settle(job, status="failed", error=fault.message, ended=time.time())

    def _refresh_nodes(self) -> None:
        self._nodes_due = time.monotonic() + _NODES_SECONDS
        if (nodes := self._launch.cluster.nodes()) != self._nodes:
            self._nodes = nodes
            self._queue.set_nodes(self._usable(nodes))
            self._builder = self._current_builder()

    def tick(self) -> None:
        self._launch.raise_if_ray_died()
        try:
            self._launch.lease.confirm()
        except LeaseLost as error:
            self.error = error
        except SweepError:
            pass  # The folder cannot be read just now. A write that needs it will say so.
        if time.monotonic() >= self._nodes_due:
            self._refresh_nodes()
        if self._auto.is_overdue:
            self._queue.discard(lambda request: request.trial_spec.measure)
            with self._halting_on_error():
                self._accept([])
        self._launch.progress.show(len(self._queue.admitted), self._waits)

    def _waits(self) -> list[str]:
        lines = self._queue.waits()
        growing = any(node.expected for node in self._nodes)
        for trial_id, since in list(self._pending.items())[:3]:
            if time.monotonic() - since > _PENDING_SECONDS:
                bundles = self._queue.admitted[trial_id].bundles
                resources = ("CPU", "GPU") if any(b.gpus for b in bundles) else ("CPU",)
                needs = [itemise(bundles, resource) for resource in resources]
                what = "the autoscaler to add a node" if growing else "Ray to place or start it"
                lines.append(
                    f"trial {trial_id} waits for {what}: it needs {' and '.join(needs)}; "
                    f"Ray has {self._launch.cluster.free()} free"
                )
        return lines
