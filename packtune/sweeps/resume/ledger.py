"""Tracks which runs a sweep folder holds, so that the driver trains only the missing ones.

Starting, resuming, retrying and extending a sweep are all one subtraction: the runs that the spec
asks for, less those that the folder holds.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from packtune.analysis.measures import BROKEN, as_columns, measures, measures_at_budget, result_row
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.metrics import METRICS_PREFIX
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.layout import START, policy_name, record_name, work_folder
from packtune.store.folder import Folder
from packtune.store.inventory import Inventory
from packtune.store.manifest import Manifest
from packtune.store.runs.checkpoints import delete_checkpoint
from packtune.store.runs.journal import Journal
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import has_stopped
from packtune.worker.jobs import EvaluationRequest, Job


class Ledger:
    """Knows which runs the folder holds and how far each has come, and so which jobs are missing.

    `records` leave out histories, parameters and actors, to save memory. A skipped run is always
    tried once more, since the cluster may have changed.
    `manifest` stands in for the folder's own.
    """

    def __init__(
        self,
        folder: Folder,
        spec: Spec,
        retry_failed: bool = False,
        manifest: Manifest | None = None,
    ) -> None:
        self.folder, self._spec = folder, spec
        manifest = manifest or folder.require_manifest()
        self.inventory = Inventory(folder, manifest)
        self.extensions: dict[str, int] = {}
        """The longer budget of each config that `packtune extend` has chosen."""
        self.unrecorded_objectives: set[str] = set()
        """The objectives that are metrics which some runs trained without."""
        self.records: dict[str, RunRecord] = {}
        self._measures: dict[str, dict[str, float]] = {}
        for record in self.inventory.records():
            self._keep(record)
            self.extend([record.config_id], record.extended_to or 0)
        for extension in manifest.extensions:
            self.extend(extension["configs"], extension["steps"])
        again = ("skipped", "failed") if retry_failed else ("skipped",)
        self.to_retry = {key for key, record in self.records.items() if record.status in again}
        """The keys of the runs that get another job, though their records say they are done."""

    def _keep(self, record: RunRecord) -> None:
        self._measures[record.key] = measures_at_budget(self._spec, record)
        for name in self._spec.objectives if record.history else ():
            if name.startswith(METRICS_PREFIX) and name not in record.history:
                self.unrecorded_objectives.add(name)
        self.records[record.key] = replace(record, history={}, params={}, actors=[])

    def extend(self, config_ids: Iterable[str], steps: int) -> None:
        """Give these configs a longer budget in all later jobs."""
        for config_id in config_ids if steps > (self._spec.stop.steps or 0) else ():
            self.extensions[config_id] = max(steps, self.extensions.get(config_id, 0))

    def job(self, run: Run, **options: Any) -> Job:
        """The job that trains a run to its end. `options` sets further fields."""
        spec, steps = self._spec, self.extensions.get(run.config.config_id)
        request = None
        if spec.evaluation and not run.rerun:
            request = EvaluationRequest(spec.evaluation, spec.evaluation_id, spec.needs_evaluation)
        job = Job(
            run,
            spec.stop.extended_to(steps) if steps else spec.stop,
            start_from=f"{self.folder.location}/{START}" if spec.start_from else None,
            evaluation=request,
            extended_to=steps,
            step_budget=steps or spec.stop.steps,
        )
        return replace(job, **options) if options else job

    def fingerprints(self) -> dict[str, str | None]:
        """Each stored run's fingerprint by its key, for the manifest's `runs`."""
        return {key: self.records[key].fingerprint for key in sorted(self.records)}

    def refresh(self, run: Run) -> RunRecord | None:
        """Reload a run's record from the folder, after a trial has written it."""
        if record := self.folder.record(run.key):
            self._keep(record)
        return record

    def settle(self, run: Run, notes: Sequence[str] = (), **facts: Any) -> None:
        """Record from the driver that a run has ended or paused. Its history is kept."""
        record = replace(self.folder.record(run.key) or RunRecord.of(run), **facts)
        if facts.get("status") in BROKEN:
            record.assign_to(run)
        record.add_notes(*notes)
        self.folder.write_record(record)
        self._keep(record)

    def forget(self, key: str) -> None:
        """Delete a run's files."""
        self.records.pop(key, None)
        delete_checkpoint(self.folder, key)
        for name in (policy_name(key), record_name(key)):
            self.folder.storage.delete(name)
        Journal(self.folder.storage, key).delete()
        self.folder.storage.delete_folder(work_folder(key))

    def is_done(self, job: Job) -> bool:
        """Whether the folder holds the job's result, even if that run is to be retried."""
        if not (record := self.records.get(job.run.key)):
            return False
        if record.status in BROKEN:
            # A broken run is tried again only once its search has given it another schedule.
            return record.has_schedule_of(job.run)
        if record.status == "skipped" or (record.status == "pruned" and job.cutoffs):
            return True
        is_finished = record.status == "finished" and has_stopped(job.stop, record)
        # One that has met its reward stops at once, but its record must show the longer budget.
        is_finished &= (job.extended_to or 0) <= (record.extended_to or 0) or bool(job.run.rerun)
        has_arrived = is_finished or job.pauses(record)
        return has_arrived and job.is_on_course(record) and not job.lacks_evaluation(record)

    def missing(self, jobs: Iterable[Job]) -> list[Job]:
        """Select the jobs that are still to do. Do not pass a job that is under way."""
        missing = []
        for job in jobs:
            if self.is_done(job) and job.run.key not in self.to_retry:
                continue
            self.to_retry.discard(job.run.key)
            if record := self.records.get(job.run.key):
                padded_size = job.padded_size or record.conditions.get("stack_size") or 0
                job = replace(job, padded_size=padded_size, new_envs=record.failed_in_env)
                facts, was_alone = job.run.env.facts, "neighbours" not in record.conditions
                if facts.simulation and facts.saving and record.iterations and was_alone:
                    # Its checkpoint holds a whole simulator, which it cannot share.
                    job = replace(job, run=replace(job.run, stack=(job.run.run_id,)))
            missing.append(job)
        return missing

    def steps_spent(self, run: Run) -> int:
        """What an ended run counts in a budget of steps: at most `stop.steps`.

        One that broke or was skipped counts in full, or a search of such runs would never end.
        """
        record, most = self.records[run.key], self._spec.stop.steps or 0
        is_sound = record.status in ("finished", "pruned") and not record.ended_early
        return min(record.steps, most) if is_sound and record.steps else most

    def columns(self, runs: Sequence[Run], rung: int | None = None) -> dict[str, list[Any]]:
        """The results of these runs that an objective reads, as columns of the `runs` frame.

        With a `rung`, they are as they were when each run paused there.
        """
        rows = []
        for run in runs:
            record, measured = self.records[run.key], self._measures[run.key]
            if rung and record.steps >= rung and (record := self.folder.record(run.key) or record):
                record.iterations = bisect_left(record.history["steps"], rung) + 1
                record.set_history(record.history)
                record.status = "running"
                measured = measures(
                    self._spec, record.history, record.evaluations, rung, pace=record.pace
                )
            rows.append(result_row(self._spec, record, measured))
        return as_columns(rows)
