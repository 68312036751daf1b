"""A run's latest checkpoint: one file with its record, its scoreboard and its engine state."""

import io
import pickle
from dataclasses import dataclass
from typing import Any

from packtune.store.migrations import MOVED_MODULES
from packtune.store.records import RunRecord
from packtune.store.scores import Scoreboard
from packtune.store.storage import Storage

EngineState = dict[str, Any]
"""What an engine needs to resume a run, in built-in types and numpy arrays.

Its `exact` entry says whether resuming gives the same results as never having stopped.
"""


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to resume one run, in whichever trial trains it next."""

    record: RunRecord
    scoreboard: Scoreboard
    engine: EngineState

    def encoded(self) -> bytes:
        """Serialise the checkpoint as a pickle of built-in types and arrays.

        That way it survives changes to packtune's classes, and loads without a GPU.
        """
        parts = {"record": vars(self.record), "scoreboard": vars(self.scoreboard)}
        return pickle.dumps(parts | {"engine": self.engine}, protocol=5)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(MOVED_MODULES.get(module, module), name)


def unpickled(content: bytes) -> Any:
    """Load a checkpoint or a pickle within one, also where it names a module that has moved."""
    return _Unpickler(io.BytesIO(content)).load()


def checkpoint_name(key: str) -> str:
    return f"checkpoints/{key}.pickle"


def read_checkpoint(storage: Storage, key: str) -> Checkpoint | None:
    """Load a run's checkpoint, or return None where it is missing or unreadable.

    The run then starts over, which costs only time.
    """
    content = storage.read(checkpoint_name(key))
    if content is None:
        return None
    try:
        parts = unpickled(content)
    except Exception as error:
        print(f"the checkpoint of {key} cannot be loaded: {error!r}")
        return None
    return Checkpoint(
        RunRecord(**parts["record"]), Scoreboard(**parts["scoreboard"]), parts["engine"]
    )
