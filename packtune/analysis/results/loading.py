"""Reads a sweep folder into `Results`, the object that the rest of packtune analyses."""

from functools import cached_property

import pandas as pd

from packtune.analysis.objectives.registry import objective_of, second_objective_of
from packtune.analysis.ranking.configs import Ranking, rank
from packtune.analysis.ranking.front import is_sound, trade_offs
from packtune.analysis.ranking.no_winner import why_no_winner
from packtune.analysis.results.frames import build_frames
from packtune.analysis.results.rated import match_frame, unrated, with_ratings
from packtune.errors import BadInput
from packtune.search_spaces.configs import digest, run_key
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import TOURNAMENT, record_name
from packtune.store.files.locking import has_live_driver
from packtune.store.files.storage import Location
from packtune.store.folder import REPAIR, Folder
from packtune.store.inventory import UNLISTED, Inventory
from packtune.store.manifest import Manifest
from packtune.store.tournament import Tournament, read_tournament


class Results:
    """A sweep folder in memory, as checks, reports and exports read it. Users get a `Sweep`.

    `runs` has a row for each run, and `history` one for each iteration of each run. `originals` is
    `runs` without the reruns. The ranking is computed when it is first needed.
    """

    def __init__(self, folder: Folder, manifest: Manifest, has_driver: bool) -> None:
        self.location, self.manifest, self.has_driver = folder.location, manifest, has_driver
        spec, self.inventory = manifest.read_spec(), Inventory(folder, manifest)
        try:
            self._tournament = read_tournament(folder) if spec.self_play else Tournament()
        except Damaged as damage:
            self._tournament = Tournament(failure=f"{damage}; {REPAIR}")
        self.frames = frames = build_frames(spec, self.inventory.records(), self._tournament)
        self.spec, self.runs, self.history = frames.spec, frames.runs, frames.history
        self.originals = self.runs[self.runs["rerun"] == 0]

    @cached_property
    def ranking(self) -> Ranking:
        return rank(self.spec, self.frames.ranked, self.searched_runs)

    @cached_property
    def configs(self) -> pd.DataFrame:
        """A row for each config, best first. The index is the rank less one."""
        configs = self.ranking.configs
        if not self.spec.second_objective:
            return configs
        front = self.trade_offs.index[self.trade_offs["on_front"]]
        return configs.assign(on_front=configs["config_id"].isin(front))

    @cached_property
    def trade_offs(self) -> pd.DataFrame:
        """The sound configs under the spec's two objectives, at a budget that all of them had."""
        configs, runs = self.ranking.configs, self.frames.ranked
        if configs["extended_to"][is_sound(configs)].nunique(dropna=False) > 1:
            configs, runs = self.configs_at_budget, self.frames.at_budget
        second = second_objective_of(self.spec)
        assert second is not None
        return trade_offs(self.spec, second, configs, runs)

    @cached_property
    def matches(self) -> pd.DataFrame:
        runs = self.runs if self.spec.self_play else with_ratings(self.runs[:0], {})
        return match_frame(self._tournament, runs)

    @cached_property
    def tournament_fault(self) -> str | None:
        """Why some finished runs of a self-play sweep have no rating, though it has ended."""
        if not (self.spec.self_play and self.complete and unrated(self.runs)):
            return None
        outdated = f"{TOURNAMENT} is missing or out of date; {REPAIR}"
        return self._tournament.failure or outdated

    @cached_property
    def why_no_winner(self) -> str | None:
        if self.spec.ranks_by_tournament and self.tournament_fault:
            return self.tournament_fault
        return why_no_winner(self.spec, self.configs, self.searched_runs, self.history)

    @cached_property
    def configs_at_budget(self) -> pd.DataFrame:
        """The ranking that `configs` would have if `packtune extend` had never been run."""
        if (runs := self.frames.at_budget) is self.runs:
            return self.ranking.configs
        return rank(self.spec, runs, self.searched_runs).configs

    @cached_property
    def searched_runs(self) -> pd.DataFrame:
        """The runs that the search chose from: no reruns, held-out seeds or extended training."""
        runs = self.frames.at_budget
        return runs[(runs["rerun"] == 0) & ~runs["held_out"]]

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

    @property
    def complete(self) -> bool:
        gaps = self.unrecorded or self.missing or self.unlisted or self.unended
        return self.manifest.complete and not gaps

    @property
    def is_running(self) -> bool:
        return self.has_driver and not self.complete

    @property
    def unrecorded(self) -> int:
        """How many more runs the search has planned than the folder holds. Negative for fewer."""
        return self.manifest.planned_runs - int((~self.originals["held_out"]).sum())

    @property
    def unended(self) -> list[str]:
        """The names of the records that say 'running'."""
        ids = self.originals["run_id"][self.originals["status"] == "running"]
        return [record_name(run_key(run_id, 0)) for run_id in ids]

    @property
    def unlisted(self) -> list[str]:
        """The names of this sweep's records that are newer than its manifest."""
        return [name for name, why in self.inventory.strays.items() if why == UNLISTED]

    @cached_property
    def missing(self) -> list[str]:
        """The names of the records that the folder should have, and has not."""
        if not self.manifest.complete or self.manifest.runs is not None:
            return self.inventory.missing()
        return sorted(map(record_name, self._expected_keys() - self.inventory.keys))

    @cached_property
    def damaged(self) -> list[Damaged]:
        """The damaged checkpoints, policies and search batches. The ranking needs none of them."""
        return self.inventory.damaged_files()

    def _expected_keys(self) -> set[str]:
        """The runs that a folder of format 1 or 2 should hold, since its manifest lists none."""
        spec, runs = self.spec, self.originals
        configs = rank(spec, runs, runs).configs
        is_finalist = configs["search_rank"] <= spec.checks.finalists
        is_finalist &= configs["status"] == "finished"
        # The release that wrote the folder may have ranked, and so confirmed, other finalists.
        was_confirmed = configs["config_id"].isin(runs["config_id"][runs["held_out"]])
        if was_confirmed.sum() >= is_finalist.sum():
            is_finalist &= was_confirmed
        return {
            run_key(digest([config_id, seed]), 0)
            for config_id, confirms in zip(configs["config_id"], is_finalist, strict=True)
            for seed in [*spec.seeds, *(spec.held_out_seeds if confirms else ())]
        }


def load_results(location: Location) -> Results:
    """Read a sweep folder, finished or not. Raises `BadInput` if it or a record is damaged."""
    folder = Folder(location)
    # Asked first, so that a driver which ends meanwhile is not taken for one that died.
    has_driver = has_live_driver(folder.storage)
    results = Results(folder, folder.require_manifest(), has_driver)
    if damaged := results.inventory.damaged:
        raise BadInput(*(f"{folder.location}: {damage}" for damage in damaged), REPAIR)
    return results
