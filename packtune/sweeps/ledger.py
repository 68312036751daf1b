"""Tracks which runs a sweep folder holds, so that the driver trains only the missing ones.

Starting, resuming, retrying and extending a sweep are all one subtraction: the runs that the spec
asks for, less those that the folder holds.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from packtune.analysis.measures import MEASURES, measures
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Spec
from packtune.store.checkpoints import checkpoint_name
from packtune.store.folder import Folder
from packtune.store.policies import policy_name
from packtune.store.records import RunRecord
from packtune.store.scores import has_stopped
from packtune.worker.jobs import Job


class Ledger:
    """Knows which runs the folder holds and how far each has come, and so which jobs are missing.

    `records` leave out histories, parameters and actors, to save memory. `touched` holds the keys
    of the runs that this launch has trained. A skipped run is always tried once more, since the
    cluster may have changed.
    """

    def __init__(self, folder: Folder, spec: Spec, retry_failed: bool = False) -> None:
        self.folder, self._spec = folder, spec
        self.records: dict[str, RunRecord] = {}
        self._measures: dict[str, dict[str, float]] = {}
        for record in folder.records():
            self._keep(record)
        again = ("skipped", "failed") if retry_failed else ("skipped",)
        self._retry = {key for key, record in self.records.items() if record.status in again}
        self.touched: set[str] = set()

    def _keep(self, record: RunRecord) -> None:
        self._measures[record.key] = measures(self._spec, record.history)
        self.records[record.key] = replace(record, history={}, params={}, actors=[])

    def refresh(self, run: Run) -> RunRecord | None:
        """Reload a run's record from the folder, after a trial has written it."""
        if record := self.folder.record(run.key):
            self._keep(record)
            self.touched.add(run.key)
        return record

    def settle(self, run: Run, notes: Sequence[str] = (), **facts: Any) -> None:
        """Record from the driver that a run is skipped, pruned or failed. Its history is kept."""
        record = self.folder.record(run.key) or RunRecord.of(run)
        record = replace(record, notes=list(dict.fromkeys([*record.notes, *notes])), **facts)
        self.folder.write_record(record)
        self._keep(record)

    def forget(self, key: str) -> None:
        """Delete a run's files."""
        self.records.pop(key, None)
        for name in (checkpoint_name(key), policy_name(key), f"runs/{key}.json"):
            self.folder.storage.delete(name)

    def missing(self, jobs: Iterable[Job]) -> list[Job]:
        """Select the jobs that are still to do. Do not pass a job that is under way."""
        missing = []
        for job in jobs:
            record = self.records.get(job.run.key)
            if record and job.run.key not in self._retry and _is_done(job, record):
                continue
            self._retry.discard(job.run.key)
            padded_size = job.padded_size or (record and record.replay.get("stack_size")) or 0
            missing.append(replace(job, padded_size=padded_size))
        return missing

    def columns(self, runs: Sequence[Run]) -> dict[str, list[Any]]:
        """The results of these runs that an objective reads, as columns of the `runs` frame."""
        facts = {
            name: [getattr(self.records[run.key], name) for run in runs]
            for name in ("status", "score", "steps")
        }
        return facts | {name: [self._measures[run.key][name] for run in runs] for name in MEASURES}


def _is_done(job: Job, record: RunRecord) -> bool:
    if record.status in ("diverged", "failed", "skipped"):
        return True
    return (record.status == "finished" and has_stopped(job.stop, record)) or job.pauses(record)
