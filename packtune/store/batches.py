"""Stores the decisions of an Optuna search in the sweep folder, one file for each batch."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from packtune.store.storage import Storage


@dataclass
class Batch:
    """One batch of suggestions. Stored, so that a resumed search cannot take another path.

    `rungs` are the step counts at which pruning has yet to happen. `pruned` gives the rung at which
    a config stopped, and `values` each config's value for Optuna, once the batch is over.
    """

    index: int
    samples: list[dict[str, Any]]
    rungs: list[int]
    pruned: dict[str, int] = field(default_factory=dict)
    values: dict[str, float | None] = field(default_factory=dict)
    over: bool = False

    @property
    def name(self) -> str:
        return f"search/batch-{self.index:05}.json"

    def write(self, storage: Storage) -> None:
        storage.write(self.name, json.dumps(asdict(self), indent=1).encode())


def read_batches(storage: Storage) -> list[Batch]:
    names = sorted(
        n for n in storage.sizes("search") if n.startswith("batch-") and n.endswith(".json")
    )
    return [Batch(**storage.read_json(f"search/{name}") or {}) for name in names]
