"""What a trial writes for its runs: records, checkpoints, policies and TensorBoard events."""

import json
import time
from collections.abc import Sequence

import numpy as np
import safetensors.numpy

from packtune.analysis.folder import MANIFEST, Folder
from packtune.analysis.records import RunRecord
from packtune.analysis.scores import Scoreboard
from packtune.errors import SweepError
from packtune.sweeps.checkpoints import Checkpoint, checkpoint_name, policy_name
from packtune.sweeps.engines.base import Engine
from packtune.sweeps.jobs import Order
from packtune.sweeps.videos import gif

# Writing may take at most one part in this many of a trial's time.
_WRITE_RATIO = 20


def not_shared(location: str) -> str:
    return (
        f"does not see the driver's {location}; pass --out a path that every node mounts, or an "
        "object store such as s3://bucket/folder"
    )


class Pace:
    """Says when a periodic write is due. At 0 seconds it always is."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._due = seconds, time.monotonic() + seconds

    def due(self) -> bool:
        self._began = time.monotonic()
        return self._began >= self._due

    def done(self) -> None:
        now = time.monotonic()
        self._due = now + (self._seconds and max(self._seconds, _WRITE_RATIO * (now - self._began)))


class Store:
    def __init__(self, order: Order) -> None:
        self._order, self.folder = order, Folder(order.location)
        self.logged: dict[str, int] = {}
        """For each run, the iterations that TensorBoard already has."""
        if not self.folder.storage.exists(MANIFEST):
            raise SweepError(f"a node that joined {not_shared(order.location)}")

    def checkpoint(self, record: RunRecord, scoreboard: Scoreboard, engine: Engine) -> bool:
        """-> whether the run can go on from it exactly."""
        self.events(record)
        state = engine.save(record.key)
        content = Checkpoint(record, scoreboard, state).encoded()
        kept = self._within_allowance("checkpoint", checkpoint_name(record.key), content, record)
        return kept and bool(state["exact"])

    def policy(self, record: RunRecord, algorithm: str, engine: Engine) -> None:
        if not record.rerun:
            about = {"engine": record.engine, "algorithm": algorithm, "params": record.params}
            metadata = {"packtune": json.dumps(about)}
            content = safetensors.numpy.save(engine.policy(record.key), metadata)
            self._within_allowance("policy", policy_name(record.key), content, record)

    def video(self, record: RunRecord, frames: Sequence[np.ndarray]) -> None:
        if not record.rerun:
            self._within_allowance("video", f"videos/{record.key}.gif", gif(frames), record)

    def events(self, record: RunRecord) -> None:
        if self._order.tensorboard and not record.rerun:
            from packtune.sweeps.tensorboard import write_events

            write_events(self.folder.storage, record, self.logged.get(record.key, 0))
            self.logged[record.key] = record.iterations

    def _within_allowance(self, what: str, name: str, content: bytes, record: RunRecord) -> bool:
        note = f"its {what} outgrew its part of recovery.checkpoint_disk and was not kept"
        if len(content) <= self._order.allowance:
            self.folder.storage.write(name, content)
        elif note not in record.notes:
            record.notes.append(note)
        return len(content) <= self._order.allowance
