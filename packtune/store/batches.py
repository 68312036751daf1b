"""Stores the decisions of an Optuna search in the sweep folder, one file for each batch."""

from dataclasses import dataclass, field
from typing import Any

from packtune.secret_values import Mask
from packtune.store.files.checksums import Damaged, build, sealed_json, unsealed_json
from packtune.store.files.layout import BATCH
from packtune.store.folder import Folder


@dataclass
class Batch:
    """One batch of suggestions. Stored, so that a resumed search cannot take another path.

    `rungs` are the step counts at which pruning has yet to happen. `pruned` gives the rung at which
    a config stopped, and `values` each config's value for Optuna, once the batch is over. `tied`
    gives the last rung at which a config was kept only because it tied with one that was.
    """

    index: int
    samples: list[dict[str, Any]]
    rungs: list[int]
    pruned: dict[str, int] = field(default_factory=dict)
    values: dict[str, float | None] = field(default_factory=dict)
    over: bool = False
    tied: dict[str, int] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"search/batch-{self.index:05}.json"

    def write(self, folder: Folder) -> None:
        data = {"sweep_id": folder.sweep_id} | vars(self)
        data["samples"] = Mask(folder.mask.typed).data(self.samples)
        folder.storage.write(self.name, sealed_json(data, readable=True))


def read_batches(folder: Folder) -> tuple[dict[int, Batch], list[Damaged]]:
    """The batches that are whole, by index, and what is wrong with each of the others."""
    batches, damaged = {}, []
    for file in sorted(filter(BATCH.fullmatch, folder.storage.sizes("search"))):
        name = f"search/{file}"
        try:
            data, is_sealed = unsealed_json(name, folder.storage.read(name) or b"")
            owner = data.pop("sweep_id", folder.sweep_id)
            batch = build(Batch, name, data, is_verified=False)
            if batch.name != name or (is_sealed and owner != folder.sweep_id):
                raise Damaged(name, "it holds another batch")
            batches[batch.index] = batch
        except Damaged as damage:
            damaged.append(damage)
    return batches, damaged
