"""Reads a sweep folder into `Results`, the object that the rest of packtune analyses."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.ranking.configs import Ranking, rank
from packtune.analysis.ranking.no_winner import why_no_winner
from packtune.analysis.results.contents import FolderContents
from packtune.analysis.results.frames import Frames, build_frames
from packtune.errors import BadInput
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.locking import has_live_driver
from packtune.store.files.storage import Location
from packtune.store.folder import REPAIR, Folder
from packtune.store.inventory import Inventory
from packtune.store.manifest import Manifest


@dataclass(frozen=True, eq=False, repr=False)
class Results:
    """A sweep folder in memory, as checks, reports and exports read it. Users get a `Sweep`.

    `runs` has a row for each run, and `history` one for each iteration of each run. The ranking is
    computed when it is first needed.
    """

    location: str
    spec: Spec
    manifest: Manifest
    runs: pd.DataFrame
    history: pd.DataFrame
    frames: Frames
    contents: FolderContents

    @cached_property
    def ranking(self) -> Ranking:
        return rank(self.spec, self.frames.ranked, self.searched_runs)

    @property
    def configs(self) -> pd.DataFrame:
        """A row for each config, best first. The index is the rank less one."""
        return self.ranking.configs

    @cached_property
    def why_no_winner(self) -> str | None:
        return why_no_winner(self.spec, self.configs, self.searched_runs, self.history)

    @cached_property
    def configs_at_budget(self) -> pd.DataFrame:
        """The ranking that `configs` would have if `packtune extend` had never been run."""
        if (runs := self.frames.at_budget) is self.runs:
            return self.configs
        return rank(self.spec, runs, self.searched_runs).configs

    @cached_property
    def searched_runs(self) -> pd.DataFrame:
        """The runs that the search chose from: no reruns, held-out seeds or extended training."""
        runs = self.frames.at_budget
        return runs[(runs["rerun"] == 0) & ~runs["held_out"]]

    @property
    def complete(self) -> bool:
        return self.contents.is_complete

    @property
    def has_schedules(self) -> bool:
        """Whether the search changed the runs' values while they trained, as PBT does."""
        return any(self.runs["schedule"])

    def history_of(self, runs: pd.DataFrame) -> pd.DataFrame:
        """The rows of `history` that belong to these runs, without their reruns."""
        history = self.history
        return history[history["run_id"].isin(runs["run_id"]) & (history["rerun"] == 0)]

    def runs_best_first(self, config_id: str | None = None) -> pd.DataFrame:
        """Sort all runs, or one config's, to choose whose policies to keep or export."""
        spec, runs = self.spec, self.frames.ranked
        runs = runs[(runs["rerun"] == 0) & ((runs["config_id"] == config_id) | (config_id is None))]
        keys = {
            "broken": runs["error"].notna(),
            "budget": -runs["extended_to"].fillna(0),
            "fitness": -objective_of(spec).fitness(spec, runs),
            "score": -runs["score"],
        }
        return runs.loc[pd.DataFrame(keys).sort_values(list(keys)).index]


def load_results(location: Location) -> Results:
    """Read a sweep folder, finished or not. Raises `BadInput` if it or a record is damaged."""
    folder = Folder(location)
    # Asked first, so that a driver which ends meanwhile is not taken for one that died.
    has_driver = has_live_driver(folder.storage)
    manifest = folder.require_manifest()
    spec, inventory = manifest.read_spec(), Inventory(folder, manifest)
    frames = build_frames(spec, inventory.records())
    runs, spec = frames.runs, frames.spec
    if inventory.damaged:
        raise BadInput(*(f"{folder.location}: {damage}" for damage in inventory.damaged), REPAIR)
    contents = FolderContents(manifest, spec, inventory, runs[runs["rerun"] == 0], has_driver)
    return Results(folder.location, spec, manifest, runs, frames.history, frames, contents)
