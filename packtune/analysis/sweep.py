"""Loads a sweep folder into data frames for analysis."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from packtune.analysis.frames import build_frames
from packtune.analysis.ranking import rank
from packtune.errors import BadInput
from packtune.search_spaces.configs import digest, run_key
from packtune.search_spaces.spec import Spec
from packtune.store.checksums import Damaged
from packtune.store.folder import REPAIR, Folder
from packtune.store.inventory import Inventory
from packtune.store.layout import record_name
from packtune.store.locking import has_live_driver
from packtune.store.manifest import Manifest
from packtune.store.storage import Location


@dataclass(frozen=True, eq=False, repr=False)
class Sweep:
    """A loaded sweep: its `runs`, `history` and `configs` frames, and its spec.

    docs/analysis.md lists the frames' columns.
    """

    location: str
    runs: pd.DataFrame
    history: pd.DataFrame
    _manifest: Manifest
    _spec: Spec
    _inventory: Inventory
    _has_driver: bool

    @cached_property
    def configs(self) -> pd.DataFrame:
        """A row for each config, best first."""
        return rank(self._spec, self.runs)

    @property
    def spec(self) -> dict[str, Any]:
        """The resolved spec of the latest launch."""
        return self._manifest.spec

    @property
    def complete(self) -> bool:
        """Whether all that the spec asks for has been done, and the folder still holds it."""
        is_whole = not (self._unrecorded or self._missing or len(self._left_running))
        return self._manifest.complete and is_whole

    @property
    def _originals(self) -> pd.DataFrame:
        return self.runs[self.runs["rerun"] == 0]

    @property
    def _left_running(self) -> pd.DataFrame:
        return self._originals[self._originals["status"] == "running"]

    @property
    def _unrecorded(self) -> int:
        """How many more runs the search has planned than the folder holds. Negative for fewer."""
        return self._manifest.planned_runs - int((~self._originals["held_out"]).sum())

    @cached_property
    def _missing(self) -> list[str]:
        """The names of the records that a complete sweep should have, and has not."""
        if not self._manifest.complete or self._manifest.runs is not None:
            return self._inventory.missing()
        # Formats 1 and 2 list no runs, so they are worked out from the configs that are left.
        spec, configs = self._spec, self.configs
        is_finalist = (configs["search_rank"] <= spec.checks.finalists) & (
            configs["status"] == "finished"
        )
        keys = {
            run_key(digest([config_id, seed]), 0)
            for config_id, confirms in zip(configs["config_id"], is_finalist, strict=True)
            for seed in [*spec.seeds, *(spec.held_out_seeds if confirms else ())]
        }
        return sorted(map(record_name, keys - self._inventory.keys))

    @cached_property
    def _damaged(self) -> list[Damaged]:
        """The damaged files on which no result rests: checkpoints, policies and batches."""
        return self._inventory.damaged_files()

    def __repr__(self) -> str:
        return f"<Sweep {self.location}: {len(self.configs)} configs, {len(self.runs)} runs>"


def load(location: Location) -> Sweep:
    """Open a sweep folder, finished or not, from a path or an object-store URI.

    Raises `BadInput` where its manifest or one of its records is damaged.
    """
    folder = Folder(location)
    # Asked first, so that a driver which ends meanwhile is not taken for one that died.
    has_driver = has_live_driver(folder.storage)
    manifest = folder.require_manifest()
    spec, inventory = manifest.read_spec(), Inventory(folder, manifest)
    runs, history = build_frames(spec, inventory.records())
    if inventory.damaged:
        raise BadInput(*(f"{folder.location}: {damage}" for damage in inventory.damaged), REPAIR)
    return Sweep(folder.location, runs, history, manifest, spec, inventory, has_driver)


def load_many(
    locations: Iterable[Location], frame: Literal["runs", "history", "configs"] = "runs"
) -> pd.DataFrame:
    """Load several sweeps and concatenate one frame of each.

    The added columns `sweep` and `location` hold each sweep's name and folder.
    """
    frames = [
        getattr(sweep, frame).assign(sweep=sweep.spec["name"], location=sweep.location)
        for sweep in map(load, locations)
    ]
    return pd.concat(frames, ignore_index=True)
