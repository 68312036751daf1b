"""Trains the runs of one trial, and says when each has ended. Needs no Ray."""

import math
import time
import uuid
from dataclasses import dataclass
from typing import Any

import numpy as np

from packtune.analysis.records import RunRecord
from packtune.analysis.scores import Scoreboard, has_stopped
from packtune.resources.bundles import ONE
from packtune.sweeps.checkpoints import checkpoint_name, read_checkpoint
from packtune.sweeps.engines.base import Broken, Engine, Progress, State, start_engine
from packtune.sweeps.envs.flat import EnvFailure, EnvNotFinite
from packtune.sweeps.jobs import Job, Order
from packtune.sweeps.stalls import StallWatch
from packtune.sweeps.storing import Pace, Store
from packtune.sweeps.whereabouts import Whereabouts

_PROCESS = uuid.uuid4().hex[:8]
RECORD_SECONDS = 2.0


@dataclass
class _Member:
    job: Job
    record: RunRecord
    scoreboard: Scoreboard

    @property
    def is_through(self) -> bool:
        return has_stopped(self.job.stop, self.record) or self.job.pauses(self.record)

    @property
    def seconds_left(self) -> float:
        """At most, at its pace so far."""
        record, stop = self.record, self.job.stop
        budgets = (self.job.pause_at or stop.steps, stop.iterations, stop.seconds)
        used = (record.steps, record.iterations, record.seconds)
        pairs = zip(budgets, used, strict=True)
        return record.seconds * min((b / u - 1 for b, u in pairs if b and u), default=0)

    def take(self, progress: Progress, seconds: float) -> None:
        record = self.record
        row = {
            "iteration": record.iterations + 1,
            "steps": record.steps + progress.steps,
            "seconds": record.seconds + seconds,
            "iteration_seconds": seconds,
        }
        row |= self.scoreboard.add(progress.episodes, progress.weights)
        record.append(row | dict(progress.statistics))


class Training:
    def __init__(self, order: Order, trial_id: str) -> None:
        self._order, self._store = order, Store(order)
        self._whereabouts = Whereabouts(
            order.site.env, order.jobs[0].run.config.params.get("model", "")
        )
        self._engine: Engine | None = None
        self._saved: dict[str, State] = {}
        self._members = {job.run.key: self._member(job, trial_id) for job in order.jobs}
        self._records = [member.record for member in self._members.values()]
        self._record_pace = Pace(RECORD_SECONDS)
        self._checkpoint_pace = Pace(order.recovery.checkpoint_seconds)
        self._watch = StallWatch(order.recovery.stall_seconds, self._give_up_on)

    def _member(self, job: Job, trial_id: str) -> _Member:
        """A rerun is evidence only if it is exact, so it starts over unless resuming is."""
        member = _Member(job, RunRecord.of(job.run), Scoreboard(job.stop.window))
        checkpoint = read_checkpoint(self._store.folder.storage, job.run.key)
        if checkpoint and (checkpoint.engine["exact"] or not job.run.rerun):
            member = _Member(job, checkpoint.record, checkpoint.scoreboard)
            member.record.resumed = member.record.resumed or "exactly"
            self._saved[job.run.key] = checkpoint.engine
        record, site = member.record, self._order.site
        record.params = job.run.config.params
        record.notes = list(dict.fromkeys([*record.notes, *job.notes]))
        record.status, record.error, record.ended = "running", None, None
        record.trial_id, record.process, record.started = trial_id, _PROCESS, time.time()
        record.simulated, record.gpu_share = site.simulated, site.share / ONE
        self._store.logged[job.run.key] = record.iterations
        return member

    @property
    def done(self) -> bool:
        return not self._members

    def advance(self, seconds: float) -> None:
        """Start if need be, and train whole iterations for about this long; none for 0.

        The clock decides nothing that is learnt.
        """
        try:
            engine, until = self._engine or self._start(), time.monotonic() + seconds
            while self._members and seconds:
                self._iterate(engine)
                if time.monotonic() >= until:
                    break
        except EnvFailure as failure:
            # From a remote runner it comes wrapped in Ray's traceback.
            cause = str(getattr(failure, "cause", failure))
            broken = Broken("diverged" if isinstance(failure, EnvNotFinite) else "failed", cause)
            self._retire(dict.fromkeys(self._members, broken))

    def _start(self) -> Engine:
        runs = [member.job.run for member in self._members.values()]
        self._engine = engine = start_engine(runs, self._order.site, self._saved, self._watch)
        self._saved = {}
        for key in engine.inexact:
            self._members[key].record.resumed = "inexactly"
        self._whereabouts.note(engine, self._records)
        # A crash can fall between a run's last checkpoint and its record.
        self._retire({key: None for key, member in self._members.items() if member.is_through})
        self._write_records()
        return engine

    def _iterate(self, engine: Engine) -> None:
        began = time.perf_counter()
        outcomes = engine.iterate()
        seconds = time.perf_counter() - began
        ended: dict[str, Broken | None] = {}
        for key, outcome in outcomes.items():
            member = self._members[key]
            member.record.trial_seconds += seconds / len(outcomes)
            member.record.gpu_seconds += self._order.gpus * seconds / len(outcomes)
            if isinstance(outcome, Progress):
                outcome = _divergence(outcome) or outcome
            if isinstance(outcome, Broken):
                ended[key] = outcome
                continue
            member.take(outcome, seconds)
            if outcome.frames:
                self._store.video(member.record, outcome.frames)
            if member.is_through:
                ended[key] = None
        records_due = self._record_pace.due()
        if ended or records_due:
            self._whereabouts.note(engine, (member.record for member in self._members.values()))
        self._retire(ended)
        if records_due:
            self._write_records()
            self._record_pace.done()
        if self._checkpoint_pace.due():
            self._write_checkpoints(engine)
            self._checkpoint_pace.done()

    def _write_records(self) -> None:
        for member in self._members.values():
            self._store.folder.write_record(member.record)

    def _write_checkpoints(self, engine: Engine) -> bool:
        """-> whether all runs can go on from them exactly."""
        members = self._members.values()
        exact = [self._store.checkpoint(each.record, each.scoreboard, engine) for each in members]
        return all(exact)

    def hand_over(self) -> None:
        """Leave the unfinished runs to other trials, unless that would change what they learn."""
        if self._engine and self._engine.is_movable() and self._write_checkpoints(self._engine):
            self._write_records()
            self._members = {}

    def _retire(self, ended: dict[str, Broken | None]) -> None:
        """None stands for a run that has reached its stop, or a rung at which it pauses."""
        for key, broken in ended.items():
            member = self._members[key]
            record, job = member.record, member.job
            record.ended = time.time()
            if broken:
                record.status, record.error = broken.status, broken.error
                self._store.events(record)
            elif self._engine:
                if has_stopped(job.stop, record):
                    record.status = "finished"
                    self._store.policy(record, job.run.config.algorithm, self._engine)
                self._store.checkpoint(record, member.scoreboard, self._engine)
            self._store.folder.write_record(record)
            if record.status == "diverged":
                self._store.folder.storage.delete(checkpoint_name(key))
            del self._members[key]
        if self._engine:
            self._engine.drop(ended)

    def _give_up_on(self, key: str, reason: str) -> None:
        """The process is about to end over an env that cannot be interrupted."""
        for member in [self._members[key]] if key in self._members else self._members.values():
            record = member.record
            record.status, record.error, record.ended = "failed", reason, time.time()
            self._store.folder.write_record(record)

    def report(self) -> dict[str, Any]:
        """What the driver shows, and needs to know, of the trial."""
        fields = ("status", "steps", "score")
        runs = {r.key: {name: getattr(r, name) for name in fields} for r in self._records}
        left = sorted(member.seconds_left for member in self._members.values())
        # The time for which it may yet hold two runs or more.
        divisible = left[-2] if len(left) > 1 else 0
        return {"runs": runs, "actors": self._whereabouts.actors, "divisible_seconds": divisible}

    def close(self, save: bool) -> None:
        """With `save`, unfinished runs are stored so that they go on from here."""
        try:
            if save and self._engine:
                self._write_checkpoints(self._engine)
                self._write_records()
        finally:
            self._members = {}
            if self._engine:
                self._engine.close()
            self._watch.close()


def _divergence(progress: Progress) -> Broken | None:
    if not all(math.isfinite(progress.statistics.get(n, 0)) for n in ("total_loss", "aux_loss")):
        return Broken("diverged", "the loss is not finite")
    if not np.isfinite(progress.weights).all():
        return Broken("diverged", "the weights are not finite")
    return None
