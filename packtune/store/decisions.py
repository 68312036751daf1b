"""The decisions of adaptive searches, stored under search/ so that a resumed one keeps its path."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from packtune.secret_values import Mask
from packtune.store.files.checksums import Damaged, build, sealed_json, unsealed_json
from packtune.store.files.layout import DECISION
from packtune.store.folder import Folder


@dataclass
class Decision:
    """One file of a search. Its `kind` must be among those of `layout.DECISION`."""

    kind: ClassVar[str]
    index: int

    @property
    def name(self) -> str:
        return f"search/{self.kind}-{self.index:05}.json"

    @classmethod
    def read_all(cls, folder: Folder) -> Iterator[Self | Damaged]:
        """Each stored decision of this kind, or what is wrong with its file, the latest first."""
        files = (f for f in folder.storage.sizes("search") if f.startswith(f"{cls.kind}-"))
        for name in (f"search/{f}" for f in sorted(filter(DECISION.fullmatch, files))[::-1]):
            try:
                data, is_sealed = unsealed_json(name, folder.storage.read(name) or b"")
                owner = data.pop("sweep_id", folder.sweep_id)
                decision = build(cls, name, data, is_verified=False)
                if decision.name != name or (is_sealed and owner != folder.sweep_id):
                    raise Damaged(name, f"it holds another {cls.kind}")
                decision.check(is_sealed)
                yield decision
            except Damaged as damage:
                yield damage

    def check(self, is_sealed: bool) -> None:
        """Raise Damaged where this, as it was read, is not what its search would write."""

    def write(self, folder: Folder) -> None:
        folder.storage.write(self.name, sealed_json({"sweep_id": folder.sweep_id} | vars(self)))


@dataclass
class Batch(Decision):
    """One batch of configs that a search suggested, and what halving decided on it.

    `rungs` are the step counts at which pruning has yet to happen. `pruned` gives the rung at which
    a config stopped, and `values` each config's value, once the batch is over. `tied`
    gives the last rung at which a config was kept only because it tied with one that was.
    """

    kind = "batch"
    samples: list[dict[str, Any]]
    rungs: list[int]
    pruned: dict[str, int] = field(default_factory=dict)
    values: dict[str, float | None] = field(default_factory=dict)
    over: bool = False
    tied: dict[str, int] = field(default_factory=dict)

    def write(self, folder: Folder) -> None:
        masked = {"samples": Mask(folder.mask.typed).data(self.samples)}
        data = {"sweep_id": folder.sweep_id} | vars(self) | masked
        folder.storage.write(self.name, sealed_json(data, readable=True))


@dataclass
class Generation(Decision):
    """A PBT population after `index` exchanges. The latest is all that the search needs to go on.

    `schedules` gives each member's changes by its id: the `generation` of each, the `parent` that
    was copied, and the new `values`. `utilities` has the fitness by which members were ranked.
    """

    kind = "generation"
    schedules: dict[str, list[dict[str, Any]]]
    utilities: dict[str, float | None] = field(default_factory=dict)

    def check(self, is_sealed: bool) -> None:
        if not is_sealed:
            raise Damaged(self.name, "it has no checksum")
        # Text could name code, such as a model, which the spec does not.
        changes = (change for schedule in self.schedules.values() for change in schedule)
        if not all(isinstance(v, int | float) for each in changes for v in each["values"].values()):
            raise Damaged(self.name, "it has values that no exchange gives")


@dataclass
class Round(Decision):
    """The runs that `method: auto` chose together.

    Each of `attempts` has a `seed` and the searched `values`, with an option of a list by its
    index. So they are all numbers, and name no code and no secret. `cutoffs` are pairs of steps and
    the least fitness with which a new config goes on there. The first round also holds what was
    `learnt` from other sweeps: their `results`, and the positions of their `winners`.
    """

    kind = "round"
    attempts: list[dict[str, Any]]
    cutoffs: list[list[float]] = field(default_factory=list)
    learnt: dict[str, list[Any]] = field(default_factory=dict)

    def check(self, is_sealed: bool) -> None:
        if not is_sealed:
            raise Damaged(self.name, "it has no checksum")
        if not all(isinstance(v, int | float) for a in self.attempts for v in a["values"].values()):
            raise Damaged(self.name, "it has values that no search gives")


def read_decisions(folder: Folder) -> list[Decision | Damaged]:
    return [each for kind in (Batch, Generation, Round) for each in kind.read_all(folder)]


def read_batches(folder: Folder) -> dict[int, Batch]:
    """The batches that are whole, in the order of their index."""
    return {b.index: b for b in reversed([*Batch.read_all(folder)]) if isinstance(b, Batch)}
