"""Compares what a sweep folder holds with what it should hold."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from packtune.analysis.ranking.configs import rank
from packtune.search_spaces.configs import digest, run_key
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.checksums import Damaged
from packtune.store.files.layout import record_name
from packtune.store.inventory import UNLISTED, Inventory
from packtune.store.manifest import Manifest


@dataclass(frozen=True, eq=False)
class FolderContents:
    """What a sweep folder lacks or has damaged. `originals` is `runs` without the reruns."""

    manifest: Manifest
    spec: Spec
    inventory: Inventory
    originals: pd.DataFrame
    has_driver: bool

    @property
    def is_complete(self) -> bool:
        gaps = self.unrecorded or self.missing or self.unlisted or self.unended
        return self.manifest.complete and not gaps

    @property
    def is_running(self) -> bool:
        return self.has_driver and not self.is_complete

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

    @cached_property
    def damaged(self) -> list[Damaged]:
        """The damaged checkpoints, policies and search batches. The ranking needs none of them."""
        return self.inventory.damaged_files()
