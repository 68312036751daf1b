"""What a trial writes for its runs: records, checkpoints, policies and TensorBoard events."""

import time
from collections.abc import Sequence

import numpy as np

from packtune.engines.base import Trainer
from packtune.envs.videos import gif
from packtune.errors import SweepError
from packtune.store.checkpoints import Checkpoint
from packtune.store.folder import Folder
from packtune.store.journal import Journal
from packtune.store.layout import MANIFEST, checkpoint_name, policy_name
from packtune.store.locking import Lease
from packtune.store.policies import StoredPolicy
from packtune.store.records import RunRecord
from packtune.store.scores import Scoreboard
from packtune.worker.jobs import TrialSpec

# Writing may take at most one part in this many of a trial's time.
_WRITE_RATIO = 20


def not_shared(location: str) -> str:
    """The end of the error message for a node that cannot see the sweep folder."""
    return (
        f"does not see the driver's {location}; pass --out a path that every node mounts, or an "
        "object store such as s3://bucket/folder"
    )


class WriteTimer:
    """Says when a periodic write is due, and stretches the period where writing is slow.

    With a period of 0 it is always due. The period is at least `ageing` times the timer's age.
    """

    def __init__(self, seconds: float, ageing: float = 0.0) -> None:
        self._seconds, self._ageing, self._created = seconds, ageing, time.monotonic()
        self._due = self._created + seconds

    def due(self) -> bool:
        self._began = time.monotonic()
        return self._began >= self._due

    def done(self) -> None:
        """Schedule the next write. Call this after the write that `due` asked for."""
        now = time.monotonic()
        period = max(self._seconds, _WRITE_RATIO * (now - self._began)) if self._seconds else 0
        self._due = now + max(period, self._ageing * (now - self._created))


class RunSaver:
    """Writes the files of a trial's runs. One that is over the size allowance is left out."""

    def __init__(self, trial_spec: TrialSpec) -> None:
        self._trial_spec, self.folder = trial_spec, Folder(trial_spec.location)
        self.logged: dict[str, int] = {}
        """For each run, the iterations that TensorBoard already has."""
        self._journals: dict[str, Journal] = {}
        if not self.folder.storage.exists(MANIFEST):
            raise SweepError(f"a node that joined {not_shared(trial_spec.location)}")
        if trial_spec.sweep_id:
            self.folder.sweep_id = trial_spec.sweep_id  # A large sweep's manifest is slow to read.
        if trial_spec.lease:
            self.folder.storage.guard = Lease(trial_spec.location, trial_spec.lease).confirm

    def progress(self, record: RunRecord, flush: bool = False) -> None:
        """Write the record of a run that goes on, and only the new part of its history."""
        journal = self._journals.setdefault(record.key, Journal(self.folder.storage, record.key))
        self.folder.write_progress(record, journal, flush)

    def checkpoint(
        self, record: RunRecord, scoreboard: Scoreboard, trainer: Trainer, is_last: bool
    ) -> bool:
        """Save a run's checkpoint. Returns whether the run can resume from it exactly.

        Only a trial's last one holds the history, or each would be larger than the one before.
        """
        self.events(record)
        if not is_last:
            self.progress(record, flush=True)
        state = trainer.save(record.key)
        content = Checkpoint(record, scoreboard, state).encoded(self.folder.sweep_id, is_last)
        kept = self._write_if_small_enough(
            "checkpoint", checkpoint_name(record.key), content, record
        )
        return kept and bool(state["exact"])

    def policy(self, record: RunRecord, algorithm: str, trainer: Trainer) -> None:
        if not record.rerun:
            weights = trainer.policy(record.key)
            policy = StoredPolicy(
                record.engine, algorithm, record.params, weights, record.fingerprint
            )
            self._write_if_small_enough("policy", policy_name(record.key), policy.encoded(), record)

    def video(self, record: RunRecord, frames: Sequence[np.ndarray]) -> None:
        if not record.rerun:
            self._write_if_small_enough("video", f"videos/{record.key}.gif", gif(frames), record)

    def events(self, record: RunRecord) -> None:
        """Write the iterations that TensorBoard lacks, if the spec asks for TensorBoard."""
        if self._trial_spec.tensorboard and not record.rerun:
            from packtune.worker.tensorboard import write_events

            write_events(self.folder.storage, record, self.logged.get(record.key, 0))
            self.logged[record.key] = record.iterations

    def _write_if_small_enough(
        self, what: str, name: str, content: bytes, record: RunRecord
    ) -> bool:
        note = f"its {what} was not kept: it is larger than its part of recovery.checkpoint_disk"
        if len(content) <= self._trial_spec.allowance:
            self.folder.storage.write(name, content)
        else:
            record.add_notes(note)
            if what == "policy":
                self.folder.storage.delete(name)  # One from an earlier stop would be stale.
        return len(content) <= self._trial_spec.allowance
