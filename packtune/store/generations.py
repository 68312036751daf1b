"""Stores the decisions of population-based training, one file for each generation."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from packtune.store.files.checksums import Damaged, build, sealed_json, unsealed_json
from packtune.store.files.layout import GENERATION
from packtune.store.folder import Folder


@dataclass
class Generation:
    """A population after `index` exchanges. The latest is all that the search needs to go on.

    `schedules` gives each member's changes by its id: the `generation` of each, the `parent` that
    was copied, and the new `values`. `utilities` are those on which this exchange rested.
    """

    index: int
    schedules: dict[str, list[dict[str, Any]]]
    utilities: dict[str, float | None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"search/generation-{self.index:05}.json"

    def write(self, folder: Folder) -> None:
        folder.storage.write(self.name, sealed_json({"sweep_id": folder.sweep_id} | vars(self)))


def read_generations(folder: Folder) -> Iterator[Generation | Damaged]:
    """Each stored generation or what is wrong with it, the latest first."""
    for file in sorted(filter(GENERATION.fullmatch, folder.storage.sizes("search")), reverse=True):
        name = f"search/{file}"
        try:
            data, is_sealed = unsealed_json(name, folder.storage.read(name) or b"")
            owner = data.pop("sweep_id", None)
            generation = build(Generation, name, data, is_sealed)
            if not is_sealed or generation.name != name or owner != folder.sweep_id:
                raise Damaged(name, "it holds another generation")
            if not _has_only_numbers(generation):
                raise Damaged(name, "it has values that no exchange gives")
            yield generation
        except Damaged as damage:
            yield damage


def _has_only_numbers(generation: Generation) -> bool:
    """Text could name code, such as a model, which the spec does not."""
    changes = (change for schedule in generation.schedules.values() for change in schedule)
    return all(isinstance(v, int | float) for each in changes for v in each["values"].values())
