"""A run's latest checkpoint: one file with its record, its scoreboard and its engine state."""

import io
import pickle
from dataclasses import dataclass, replace
from typing import Any

from packtune.errors import describe_error, is_out_of_memory
from packtune.store.buffers import REPLAY, BufferFiles, Gain
from packtune.store.checksums import Damaged
from packtune.store.folder import Folder
from packtune.store.journal import History, Journal
from packtune.store.layout import checkpoint_name
from packtune.store.migrations import MOVED_MODULES
from packtune.store.pickle_seal import check_pickle, sealed_pickle
from packtune.store.records import RunRecord
from packtune.store.scores import Scoreboard

EngineState = dict[str, Any]
"""What an engine needs to resume a run, in built-in types and numpy arrays.

Its `exact` entry says whether resuming gives the same results as never having stopped. An engine
that saves its envs does so under `envs`, and builds new ones where that is None. One may give its
replay buffer under `replay_parts`, as a `SavedBuffer`.
"""


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume one run, in whichever trial trains it next."""

    record: RunRecord
    scoreboard: Scoreboard
    engine: EngineState

    def encoded(self, sweep_id: str | None, with_history: bool = True) -> bytes:
        """Serialise the checkpoint as a pickle of built-in types and arrays.

        That way it survives changes to packtune's classes, and loads without a GPU. Leave out the
        history only where the run's journal has it.
        """
        record = vars(self.record) | {"history": self.record.history if with_history else {}}
        parts = {"record": record, "scoreboard": vars(self.scoreboard), "engine": self.engine}
        return sealed_pickle(pickle.dumps(parts, protocol=5), sweep_id, self.record.key)


class CheckpointUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED_MODULES.get(module, module), name)


def unpickled(content: bytes) -> Any:
    """Load a checkpoint or a pickle within one, also where it names a module that has moved."""
    return CheckpointUnpickler(io.BytesIO(content)).load()


def read_checkpoint(folder: Folder, key: str) -> Checkpoint | None:
    """Load a run's checkpoint, or return None where it has none. Raises Damaged."""
    name = checkpoint_name(key)
    content = folder.storage.read(name)
    if content is None:
        return None
    is_verified = check_pickle(name, content, folder.sweep_id, key)
    try:
        parts = unpickled(content)
        record = RunRecord(**parts["record"])
        checkpoint = Checkpoint(record, Scoreboard(**parts["scoreboard"]), parts["engine"])
    except Exception as error:
        if is_verified or is_out_of_memory(error):
            raise  # The fault is this process's, and the file may well load in another.
        raise Damaged(name, f"loading it raised {describe_error(error)}") from None
    if record.key != key:
        raise Damaged(name, f"it is that of run {record.key}")
    if record.iterations and not record.history:
        record.set_history(_history_up_to(record, folder))
    if listing := checkpoint.engine.get(REPLAY):
        files = BufferFiles(folder, key, listing.pop("parts"))
        checkpoint.engine[REPLAY] = files.opened(**listing)
    return checkpoint


def write_copy(folder: Folder, checkpoint: Checkpoint) -> None:
    """Store a checkpoint that was read from the folder, under the key that its record now has."""
    key, state = checkpoint.record.key, checkpoint.engine
    files = BufferFiles(folder, key)
    gain = files.gain(state[REPLAY]) if REPLAY in state else Gain({"parts": []}, {})
    listed = state | ({REPLAY: gain.listing} if REPLAY in state else {})
    files.write(gain, replace(checkpoint, engine=listed).encoded(folder.sweep_id))


def delete_checkpoint(folder: Folder, key: str) -> None:
    folder.storage.delete(checkpoint_name(key))
    BufferFiles(folder, key).delete_others()


def _history_up_to(record: RunRecord, folder: Folder) -> History:
    """Find the history that a checkpoint left out, in the run's journal or else in its record."""

    def leads_to_checkpoint(history: History) -> bool:
        return history.get("fingerprint", [])[record.iterations - 1 :][:1] == [record.fingerprint]

    if leads_to_checkpoint(history := Journal(folder.storage, record.key).read()):
        return history
    if (stored := folder.record(record.key)) and leads_to_checkpoint(stored.history):
        return stored.history
    raise Damaged(checkpoint_name(record.key), "the history that leads up to it is lost")
