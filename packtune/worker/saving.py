"""What a trial writes for its runs: records, checkpoints, policies and TensorBoard events."""

import contextlib
import copy
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from packtune.engines.process_facts import takes_gpu_path
from packtune.engines.trainer import Trainer
from packtune.envs.videos import gif
from packtune.errors import SweepError
from packtune.hyperparameters.registry import built_in_name
from packtune.hyperparameters.values import parse_size
from packtune.store.files.layout import MANIFEST, checkpoint_name, events_folder, policy_name
from packtune.store.files.locking import Lease
from packtune.store.folder import Folder
from packtune.store.runs.buffers import REPLAY, BufferFiles, BufferUpdate
from packtune.store.runs.checkpoints import Checkpoint, EngineState, delete_checkpoint
from packtune.store.runs.events import write_events
from packtune.store.runs.journal import Journal
from packtune.store.runs.policies import StoredPolicy
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores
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
        return time.monotonic() >= self._due

    def begin(self) -> None:
        """Call this before the write that `due` asked for, and `done` once it is written."""
        self._began, self._due = time.monotonic(), math.inf

    def done(self) -> None:
        now = time.monotonic()
        period = max(self._seconds, _WRITE_RATIO * (now - self._began)) if self._seconds else 0
        self._due = now + max(period, self._ageing * (now - self._created))


class _Writer:
    """Carries out writes in order: in a thread while a GPU trains on, and otherwise at once.

    After an error the thread writes no more, and the next call raises it.
    """

    def __init__(self, in_background: bool) -> None:
        self._thread = ThreadPoolExecutor(1, "packtune-writer") if in_background else None
        self._error: Exception | None = None

    def submit(self, write: Callable[..., None], *arguments: Any) -> None:
        if self._error:
            raise self._error
        if self._thread:
            self._thread.submit(self._attempt, write, *arguments)
        else:
            write(*arguments)

    def wait(self) -> None:
        if self._thread:
            self._thread.submit(lambda: None).result()
        if self._error:
            raise self._error

    def _attempt(self, write: Callable[..., None], *arguments: Any) -> None:
        try:
            if self._error is None:
                write(*arguments)
        except Exception as error:
            self._error = error


class RunSaver:
    """Writes the files of a trial's runs. A checkpoint or video above its allowance is left out.

    Beside a GPU it writes in the background, from copies: `wait` before reading the folder.
    """

    def __init__(self, trial_spec: TrialSpec) -> None:
        self._trial_spec, self.folder = trial_spec, Folder(trial_spec.location)
        self._logged: dict[str, int] = {}
        """For each run, the iterations that TensorBoard already has."""
        self._journals: dict[str, Journal] = {}
        self._buffers: dict[str, BufferFiles] = {}
        has_gpu = bool(trial_spec.gpus) and not trial_spec.allocation.simulated
        self._in_background = takes_gpu_path(has_gpu)
        self._writer = _Writer(self._in_background)
        if not self.folder.storage.exists(MANIFEST):
            raise SweepError(f"a node that joined {not_shared(trial_spec.location)}")
        if trial_spec.sweep_id:
            self.folder.sweep_id = trial_spec.sweep_id  # A large sweep's manifest is slow to read.
        if trial_spec.key:
            self.folder.key = trial_spec.key
        self.folder.mask, self.folder.is_trusted = trial_spec.mask, trial_spec.is_trusted
        if trial_spec.lease:
            self.folder.storage.guard = Lease(trial_spec.location, trial_spec.lease).confirm

    def take_up(self, record: RunRecord, checkpoint: Checkpoint | None) -> None:
        """Note what the folder has of a run already, so that it is not written again."""
        self._logged[record.key] = record.iterations
        buffer = checkpoint.engine.get(REPLAY) if checkpoint else None
        parts = buffer.parts if buffer else ()
        self._buffers[record.key] = BufferFiles(self.folder, record.key, parts)

    def start_afresh(self, record: RunRecord) -> None:
        """Drop the checkpoint and journal of a run whose history has been replaced."""
        self.wait()
        delete_checkpoint(self.folder, record.key)
        self._journals.pop(record.key, None)
        self._buffers[record.key] = BufferFiles(self.folder, record.key)

    def restart(self, record: RunRecord) -> None:
        """As `start_afresh`, and drop its TensorBoard events too, since all will come again."""
        self.start_afresh(record)
        if self._logged.pop(record.key, 0) and not record.rerun:
            label = record.masked(self.folder.mask).label
            self.folder.storage.delete_folder(events_folder(record.config_id, label))

    def wait(self) -> None:
        """Return once all is written."""
        self._writer.wait()

    @contextlib.contextmanager
    def timed(self, timer: WriteTimer) -> Iterator[None]:
        """Time the writes in this block, so that `timer` can put off the next if they are slow."""
        timer.begin()
        yield
        self._writer.submit(timer.done)

    def _submit(self, write: Callable[[RunRecord], None], record: RunRecord) -> None:
        """Have `write` called with the record as it is now, even if that happens later."""
        if not self._in_background:
            write(record)
            return
        frozen, history = copy.copy(record), dict(record.history)
        frozen.code = {name: list(versions) for name, versions in record.code.items()}

        def cut_and_write() -> None:  # A history only grows, so it need not be copied yet.
            frozen.set_history(history)
            write(frozen)

        self._writer.submit(cut_and_write)

    def progress(self, record: RunRecord, flush: bool = False) -> None:
        """Write the record of a run that goes on, and only the new part of its history."""
        if record.key not in self._journals:
            self._journals[record.key] = Journal(self.folder.storage, record.key)
        journal = self._journals[record.key]
        self._submit(lambda each: self.folder.write_progress(each, journal, flush), record)

    def record(self, record: RunRecord) -> None:
        """Write the whole record of a run that ends or leaves the trial."""
        self._submit(self.folder.write_record, record)
        if record.status in ("diverged", "pruned"):
            self._writer.submit(delete_checkpoint, self.folder, record.key)

    def checkpoint(self, record: RunRecord, scores: SavedScores, trainer: Trainer) -> bool:
        """Save a run that ends or leaves the trial. Returns whether it can resume exactly."""
        self.events(record)
        state, buffer_bytes, write = self._engine_state(record.key, trainer)
        content = Checkpoint(record, scores, state).encoded(self.folder)
        if fits := self._fits("checkpoint", len(content) + buffer_bytes, record):
            self._writer.submit(write, content)
        return fits and state["exact"]

    def periodic_checkpoint(self, record: RunRecord, scores: SavedScores, trainer: Trainer) -> None:
        """Save a run that trains on. Its history goes into the journal, to be written once."""
        self.events(record)
        self.progress(record, flush=True)
        state, buffer_bytes, write = self._engine_state(record.key, trainer)

        def encode_and_write(frozen: RunRecord) -> None:
            content = Checkpoint(frozen, scores, state).encoded(self.folder, False)
            if self._fits("checkpoint", len(content) + buffer_bytes, record):
                write(content)

        self._submit(encode_and_write, record)

    def _engine_state(
        self, key: str, trainer: Trainer
    ) -> tuple[EngineState, int, Callable[[bytes], None]]:
        """A run's state, the size of any replay buffer beside it, and its checkpoint's writer."""
        state = trainer.save(key)
        if (buffer := state.get(REPLAY)) is None:
            return state, 0, functools.partial(self.folder.storage.write, checkpoint_name(key))
        files, update = self._buffers[key], BufferUpdate({}, {})
        if buffer.size <= self._trial_spec.allowance:
            self.wait()  # Which rows are new depends on the parts that have been written.
            update = files.update_for(buffer)
        return state | {REPLAY: update.listing}, buffer.size, functools.partial(files.write, update)

    def policy(self, record: RunRecord, trainer: Trainer) -> None:
        """Write a run's policy, even above the allowance: the driver deletes the worst ones."""
        if record.rerun or not (weights := trainer.policy(record.key)):
            return
        params, name = record.masked(self.folder.mask).params, policy_name(record.key)
        algorithm = built_in_name(type(self._trial_spec.jobs[0].run.params))
        policy = StoredPolicy(record.engine, algorithm, params, weights, record.fingerprint)
        content = policy.encoded()
        if len(content) <= parse_size(self._trial_spec.recovery.checkpoint_disk):
            self._writer.submit(self.folder.storage.write, name, content)
        else:
            record.add_notes("its policy was not kept: it is larger than recovery.checkpoint_disk")
            self._writer.submit(self.folder.storage.delete, name)  # One from an earlier stop.

    def video(self, record: RunRecord, frames: Sequence[np.ndarray]) -> None:
        if not record.rerun and self._fits("video", len(content := gif(frames)), record):
            self._writer.submit(self.folder.storage.write, f"videos/{record.key}.gif", content)

    def events(self, record: RunRecord) -> None:
        """Write the iterations that TensorBoard lacks, if the spec asks for TensorBoard."""
        if self._trial_spec.tensorboard and not record.rerun:
            first = self._logged.get(record.key, 0)
            masked = record.masked(self.folder.mask)
            self._submit(lambda each: write_events(self.folder.storage, each, first), masked)
            self._logged[record.key] = record.iterations

    def _fits(self, what: str, size: int, record: RunRecord) -> bool:
        if size > self._trial_spec.allowance:
            record.add_notes(
                f"its {what} was not kept: it is larger than its part of recovery.checkpoint_disk"
            )
        return size <= self._trial_spec.allowance
