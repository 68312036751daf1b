"""A run's latest checkpoint: one file with its record, its scoreboard and its engine state."""

import pickle
from dataclasses import dataclass

from packtune.analysis.records import RunRecord
from packtune.analysis.scores import Scoreboard
from packtune.analysis.storage import Storage
from packtune.sweeps.engines.base import State

EXPORTED_POLICY = "policy.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    record: RunRecord
    scoreboard: Scoreboard
    engine: State

    def encoded(self) -> bytes:
        """Built-in types and arrays, so that it outlives our classes and loads with no GPU."""
        parts = {"record": vars(self.record), "scoreboard": vars(self.scoreboard)}
        return pickle.dumps(parts | {"engine": self.engine}, protocol=5)


def checkpoint_name(key: str) -> str:
    return f"checkpoints/{key}.pickle"


def policy_name(key: str) -> str:
    return f"policies/{key}.safetensors"


def read_checkpoint(storage: Storage, key: str) -> Checkpoint | None:
    """None where there is none that opens. The run then starts over, which costs only time."""
    content = storage.read(checkpoint_name(key))
    if content is None:
        return None
    try:
        parts = pickle.loads(content)
    except Exception as error:
        print(f"the checkpoint of {key} does not open: {error!r}")
        return None
    return Checkpoint(
        RunRecord(**parts["record"]), Scoreboard(**parts["scoreboard"]), parts["engine"]
    )
