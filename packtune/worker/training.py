"""The training loop of one trial. It needs no Ray; cluster/trainable.py runs it in an actor."""

import contextlib
import copy
import dataclasses
import os
import time
import uuid
from collections.abc import Iterable, Sequence
from typing import Any

from packtune.engines.base import start_trainer
from packtune.engines.process_facts import is_poisoned
from packtune.engines.trainer import RunEnd, RunFailure, Trainer
from packtune.envs.failures import EnvFailure, EnvNotFinite, EnvsLost
from packtune.envs.stepping.stalls import StallWatch
from packtune.errors import BadInput, ProcessKilled, is_out_of_memory
from packtune.process_state import has_outlived_sigterm
from packtune.resources.bundles import ONE
from packtune.store.runs.checkpoints import EngineState
from packtune.store.runs.policies import read_exported_policy
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores
from packtune.store.runs.scores import has_stopped
from packtune.worker.bookkeeping import ActiveRun, Bookkeeper, Ended
from packtune.worker.conditions import TrialConditions
from packtune.worker.jobs import Job, TrialSpec
from packtune.worker.resuming import resume_point
from packtune.worker.saving import RunSaver, WriteTimer

_PROCESS = uuid.uuid4().hex[:8]
RECORD_SECONDS = 2.0
# In an object store each write of a record adds a file, so an old trial writes less often.
_AGEING = 0.01


def _name_this_process() -> None:
    global _PROCESS
    _PROCESS = uuid.uuid4().hex[:8]


# The embedded Ray's workers are forks of a process that has imported this.
os.register_at_fork(after_in_child=_name_this_process)


def _blame_a_signal() -> None:
    """Slurm's SIGTERM also reaches a run's script or simulator, whose end is then no result."""
    if has_outlived_sigterm():
        raise ProcessKilled("a run's own process ended on the SIGTERM that its whole job got")


class Training:
    """The loop of one trial: it steps the engine's trainer, keeps each run's record, and saves."""

    def __init__(self, trial_spec: TrialSpec, trial_id: str) -> None:
        self._trial_spec, self._saver = trial_spec, RunSaver(trial_spec)
        self._conditions = TrialConditions(trial_spec.jobs[0].run, trial_spec.driver_code)
        self._trainer: Trainer | None = None
        self._working_since: float | None = None
        self._trial_id, self._blameless_losses = trial_id, 0
        self._records: dict[str, RunRecord] = {}
        self._take_up(trial_spec.jobs)
        self._record_timer = WriteTimer(
            RECORD_SECONDS, 0 if self._saver.folder.storage.local else _AGEING
        )
        self._checkpoint_timer = WriteTimer(trial_spec.recovery.checkpoint_seconds)
        self._watch = StallWatch(trial_spec.recovery.stall_seconds, self._give_up_on)

    def _take_up(self, jobs: Sequence[Job]) -> None:
        self._saved: dict[str, EngineState] = {}
        if jobs and (hook := jobs[0].on_pause):
            jobs = hook.up_to_date(jobs, self._saver.folder)
        self._active = {job.run.key: self._activate(job) for job in jobs}
        self._records |= {key: active.record for key, active in self._active.items()}
        self._books = Bookkeeper(self._active, self._saver, self._trial_spec.gpus)

    def _activate(self, job: Job) -> ActiveRun:
        """Make a job's record and scores, from its checkpoint if it has one."""
        active = ActiveRun(job, RunRecord.of(job.run), SavedScores(job.stop.window))
        checkpoint, notes = resume_point(job, self._saver.folder, self._conditions)
        if checkpoint:
            active = ActiveRun(job, checkpoint.record, checkpoint.scores)
            self._saved[job.run.key] = checkpoint.engine
        record, allocation = active.record, self._trial_spec.allocation
        # A run may be at its stop already, after a crash or where its record was lost.
        if not active.should_stop:
            record.add_notes(*job.notes, *notes)
            if checkpoint:
                record.resumed = (record.resumed or "exactly") if not notes else "inexactly"
        record.assign_to(job.run)
        record.trial_id, record.extended_to = self._trial_id, job.extended_to
        if not (record.status == "finished" and has_stopped(job.stop, record)):
            record.status, record.error, record.ended = "running", None, None
            record.ended_under = None if not active.should_stop else record.ended_under
            record.process, record.started = _PROCESS, time.time()
            record.simulated, record.gpu_share = allocation.simulated, allocation.share / ONE
        self._saver.take_up(record, checkpoint)
        return active

    @property
    def done(self) -> bool:
        return not self._active

    def advance(self, seconds: float) -> None:
        """Train whole iterations for about this long. With 0, only start the trainer."""
        try:
            trainer, until = self._trainer or self._start(), time.monotonic() + seconds
            while self._active and seconds:
                self._iterate(trainer)
                if time.monotonic() >= until:
                    break
        except EnvsLost as loss:
            _blame_a_signal()
            self._go_back(loss)
            if self._active:
                self.advance(seconds)
        except EnvFailure as error:
            _blame_a_signal()
            if is_poisoned():
                raise  # CUDA reports an error late, so the env may not be at fault.
            # From a remote runner it comes wrapped in Ray's traceback.
            cause = str(getattr(error, "cause", error))
            failure = RunFailure("diverged" if isinstance(error, EnvNotFinite) else "failed", cause)
            self._books.catch_up()
            self._retire(dict.fromkeys(self._active, failure))
        if self.done:
            self._saver.wait()

    def _go_back(self, loss: EnvsLost) -> None:
        """After env processes have died, fail the runs at fault and resume the others."""
        self._books.catch_up()
        reasons = {key: each for key, each in loss.at_fault.items() if key in self._active}
        self._blameless_losses += 0 if reasons else 1
        if self._blameless_losses > self._trial_spec.recovery.retries:
            reasons = dict.fromkeys(self._active, str(loss))
        self._retire({key: RunFailure("failed", each) for key, each in reasons.items()})
        if self._trainer:
            self._trainer.close()
        self._saver.wait()
        self._trainer, self._working_since, self._saver = None, None, RunSaver(self._trial_spec)
        self._take_up([active.job for active in self._active.values()])

    def _start(self) -> Trainer:
        """Start the engine's trainer, and retire the runs that have nothing to train."""
        jobs = [active.job for active in self._active.values()]
        runs, steps = [job.run for job in jobs], jobs[0].step_budget or jobs[0].stop.steps
        allocation = dataclasses.replace(
            self._trial_spec.allocation,
            location=self._trial_spec.location,
            steps=steps,
            pause_at=jobs[0].pause_at,
        )
        self._trainer = trainer = start_trainer(runs, allocation, self._saved, self._watch)
        self._open_books(trainer)
        arrived = [key for key, active in self._active.items() if active.should_stop]
        self._retire(dict.fromkeys(arrived), has_checkpoint=True)
        self._note_inexact(trainer)
        fresh = [each.job for key, each in self._active.items() if key not in self._saved]
        self._saved = {}
        failures = {job.run.key: self._apply_start(job, trainer) for job in fresh}
        self._retire({key: failure for key, failure in failures.items() if failure})
        if self._active:
            self._conditions.note(trainer, (active.record for active in self._active.values()))
            self._write_progress(flush=True)
        return trainer

    def _open_books(self, trainer: Trainer) -> None:
        gpus, on_gpu = self._trial_spec.gpus, trainer.reports_tables
        self._books = Bookkeeper(self._active, self._saver, gpus, on_gpu)

    def _note_inexact(self, trainer: Trainer) -> None:
        for key in trainer.inexact.keys() & self._active.keys():
            record = self._active[key].record
            record.resumed = "inexactly"
            record.add_notes(*filter(None, [trainer.inexact[key]]))

    def _apply_start(self, job: Job, trainer: Trainer) -> RunFailure | None:
        """Give a new run the weights of the exported policy that its job names, if any."""
        try:
            if job.start_from:
                weights = read_exported_policy(job.start_from).weights
                trainer.start_from_policy(job.run.key, weights)
        except BadInput as error:
            return RunFailure("failed", str(error))
        return None

    def _iterate(self, trainer: Trainer) -> None:
        began = self._working_since or time.perf_counter()
        try:
            outcomes = trainer.iterate()
        except Exception as error:
            self._books.catch_up()
            if is_out_of_memory(error):
                self._keep_progress(trainer)
            raise
        if has_outlived_sigterm() and any(
            isinstance(each, RunFailure | RunEnd) for each in outcomes.values()
        ):
            _blame_a_signal()
        seconds = time.perf_counter() - began
        self._working_since = began + (seconds if outcomes else 0) if trainer.works_ahead else None
        ended = self._books.add(outcomes, seconds)
        records_due, checkpoints_due = self._record_timer.due(), self._checkpoint_timer.due()
        if records_due or checkpoints_due:
            self._books.catch_up()
        if noted := self._active if records_due or checkpoints_due else ended:
            self._conditions.note(trainer, (self._active[key].record for key in noted))
        if len(ended) == len(self._active) and not any(ended.values()):
            ended = self._try_to_go_on(ended, trainer)
        self._retire(ended)
        if records_due:
            with self._saver.timed(self._record_timer):
                self._write_progress()
        if checkpoints_due:
            with self._saver.timed(self._checkpoint_timer):
                for active in self._active.values():
                    self._saver.periodic_checkpoint(active.record, active.scores, trainer)

    def _try_to_go_on(self, paused: Ended, trainer: Trainer) -> Ended:
        """Let the jobs' `on_pause` keep the runs, which have all paused. Returns those that end."""
        runs = self._active.values()
        jobs = [active.job for active in runs]
        if not (hook := jobs[0].on_pause) or not hook.can_decide(jobs):
            return paused
        if failures := self._evaluate(runs, trainer):
            return paused | failures
        self._saver.wait()
        for job, source in hook.decide(jobs, [each.record for each in runs], self._saver.folder):
            active = self._active[job.run.key]
            active.job = job
            if source:
                trainer.copy_run(source, job.run)
                vars(active.record).update(vars(copy.deepcopy(self._active[source].record)))
                active.record.assign_to(job.run)
                active.scores = self._active[source].scores
                self._saver.start_afresh(active.record)
        self._note_inexact(trainer)
        self._open_books(trainer)
        return {}

    def _keep_progress(self, trainer: Trainer) -> None:
        """Save the runs of a trial that has run out of memory, for the one that retries them."""
        has_learnt = any(active.record.iterations for active in self._active.values())
        # Whatever goes wrong here, the shortage is the error to report.
        with contextlib.suppress(Exception):
            if has_learnt and trainer.roll_back():
                self._write_checkpoints(trainer)
                self._write_records()

    def _write_progress(self, flush: bool = False) -> None:
        for active in self._active.values():
            self._saver.progress(active.record, flush)

    def _write_records(self) -> None:
        for active in self._active.values():
            self._saver.record(active.record)

    def _write_checkpoints(self, trainer: Trainer) -> bool:
        """Save every run, and say whether all can go on from there exactly."""
        exact = [
            self._saver.checkpoint(each.record, each.scores, trainer)
            for each in self._active.values()
        ]
        return all(exact)

    def hand_over(self) -> None:
        """Save and give up the unfinished runs, so that the driver can divide them among trials.

        It does nothing where they could not go on exactly.
        """
        self._books.catch_up()
        if self._trainer and self._trainer.is_movable() and self._write_checkpoints(self._trainer):
            self._write_records()
            self._active = {}

    def _retire(self, ended: Ended, has_checkpoint: bool = False) -> None:
        """Save these runs and stop training them."""
        if any(ended.values()):
            _blame_a_signal()
        sound = [self._active[key] for key, failure in ended.items() if not failure]
        sound = [each for each in sound if not each.pruned_at]
        unevaluated = self._evaluate(sound, self._trainer) if self._trainer else {}
        for key, failure in ended.items():
            active = self._active[key]
            record, job = active.record, active.job
            record.ended = record.ended or time.time()
            if failure and record.status != "finished":
                record.status, record.error = failure.status, failure.error
                self._saver.events(record)
            elif active.pruned_at:
                record.status, record.pruned_at = "pruned", active.pruned_at
                self._saver.events(record)
            elif self._trainer:
                if has_stopped(job.stop, record):
                    record.status = "finished"
                if record.status == "finished" or self._trial_spec.keeps_every_policy:
                    self._saver.policy(record, self._trainer)
                if has_checkpoint:
                    self._saver.events(record)  # Its evaluation may be new.
                else:
                    self._saver.checkpoint(record, active.scores, self._trainer)
                # After the checkpoint, so that a retry has only the evaluation to do.
                if failure := unevaluated.get(key):
                    _blame_a_signal()
                    record.status, record.error = failure.status, failure.error
            self._saver.record(record)
            del self._active[key]
        if self._trainer:
            self._trainer.drop(ended)

    def _evaluate(self, runs: Iterable[ActiveRun], trainer: Trainer) -> dict[str, RunFailure]:
        """Give these runs any final evaluation that they lack. Returns those that failed in it."""
        due = {each.record.key: each for each in runs if each.job.lacks_evaluation(each.record)}
        if not due or not (request := next(iter(due.values())).job.evaluation):
            return {}
        failures = {}
        for key, result in trainer.evaluate(due.keys(), request.settings).items():
            if isinstance(result, RunFailure):
                failures[key] = RunFailure("failed", f"{result.error}, in the final evaluation")
            else:
                due[key].add_evaluation(result, request.settings_id)
        return failures

    def _give_up_on(self, key: str, reason: str) -> None:
        """Record a run as failed, just before the stall watch kills this process for its env."""
        self._books.catch_up()
        for active in [self._active[key]] if key in self._active else self._active.values():
            record = active.record
            record.status, record.error, record.ended = "failed", reason, time.time()
            self._saver.record(record)
        self._saver.wait()

    def report(self) -> dict[str, Any]:
        """The trial's progress, for the driver.

        `divisible_seconds` is how long it will still hold two runs or more, and can be divided.
        """
        self._books.catch_up()
        fields = RunRecord.PROGRESS
        runs = {r.key: {name: getattr(r, name) for name in fields} for r in self._records.values()}
        left = sorted(active.seconds_left for active in self._active.values())
        divisible = left[-2] if len(left) > 1 else 0
        return {"runs": runs, "actors": self._conditions.actors, "divisible_seconds": divisible}

    def close(self, save: bool) -> None:
        """Release the trainer. With `save`, first store the unfinished runs so they can resume."""
        try:
            if save and self._trainer:
                self._books.catch_up()
                self._write_checkpoints(self._trainer)
                for active in self._active.values() if self._trial_spec.keeps_every_policy else ():
                    self._saver.policy(active.record, self._trainer)
                self._write_records()
        finally:
            self._active = {}
            if self._trainer:
                self._trainer.close()
            self._watch.close()
            self._saver.wait()
