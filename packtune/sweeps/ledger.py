"""Tracks which runs a sweep folder holds, so that the driver trains only the missing ones.

Starting, resuming, retrying and extending a sweep are all one subtraction: the runs that the spec
asks for, less those that the folder holds.
"""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from packtune.analysis.measures import MEASURES, measures
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Spec
from packtune.store.checkpoints import delete_checkpoint
from packtune.store.folder import Folder
from packtune.store.inventory import Inventory
from packtune.store.journal import Journal
from packtune.store.layout import policy_name, record_name
from packtune.store.manifest import Manifest
from packtune.store.records import RunRecord
from packtune.store.scores import has_stopped
from packtune.worker.jobs import Job


class Ledger:
    """Knows which runs the folder holds and how far each has come, and so which jobs are missing.

    `records` leave out histories, parameters and actors, to save memory. `touched` holds the keys
    of the runs that this launch has trained. A skipped run is always tried once more, since the
    cluster may have changed. `manifest` stands in for the folder's own.
    """

    def __init__(
        self,
        folder: Folder,
        spec: Spec,
        retry_failed: bool = False,
        manifest: Manifest | None = None,
    ) -> None:
        self.folder, self._spec = folder, spec
        self.inventory = Inventory(folder, manifest or folder.require_manifest())
        self.records: dict[str, RunRecord] = {}
        self._measures: dict[str, dict[str, float]] = {}
        for record in self.inventory.records():
            self._keep(record)
        again = ("skipped", "failed") if retry_failed else ("skipped",)
        self.to_retry = {key for key, record in self.records.items() if record.status in again}
        """The keys of the runs that get another job, though their records say they are done."""
        self.touched: set[str] = set()

    def _keep(self, record: RunRecord) -> None:
        self._measures[record.key] = measures(self._spec, record.history, record.pruned_at)
        self.records[record.key] = replace(record, history={}, params={}, actors=[])

    def fingerprints(self) -> dict[str, str | None]:
        """The `runs` of a manifest that is written now."""
        return {key: self.records[key].fingerprint for key in sorted(self.records)}

    def refresh(self, run: Run) -> RunRecord | None:
        """Reload a run's record from the folder, after a trial has written it."""
        if record := self.folder.record(run.key):
            self._keep(record)
            self.touched.add(run.key)
        return record

    def settle(self, run: Run, notes: Sequence[str] = (), **facts: Any) -> None:
        """Record from the driver that a run is skipped, pruned or failed. Its history is kept."""
        record = replace(self.folder.record(run.key) or RunRecord.of(run), **facts)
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

    def is_done(self, job: Job) -> bool:
        """Whether the folder holds the job's result, even if that run is to be retried."""
        record = self.records.get(job.run.key)
        return record is not None and _is_done(job, record)

    def missing(self, jobs: Iterable[Job]) -> list[Job]:
        """Select the jobs that are still to do. Do not pass a job that is under way."""
        missing = []
        for job in jobs:
            if self.is_done(job) and job.run.key not in self.to_retry:
                continue
            self.to_retry.discard(job.run.key)
            if record := self.records.get(job.run.key):
                padded_size = job.padded_size or record.replay.get("stack_size") or 0
                job = replace(job, padded_size=padded_size, new_envs=record.failed_in_env)
            missing.append(job)
        return missing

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
                measured = measures(self._spec, record.history, rung)
            rows.append(vars(record) | measured)
        return {
            name: [row[name] for row in rows] for name in ("status", "score", "steps", *MEASURES)
        }


def _is_done(job: Job, record: RunRecord) -> bool:
    if record.status in ("diverged", "failed", "skipped"):
        return True
    return (record.status == "finished" and has_stopped(job.stop, record)) or job.pauses(record)
