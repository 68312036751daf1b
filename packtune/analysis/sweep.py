"""Loads a sweep folder into data frames for analysis."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import pandas as pd

from packtune.analysis.frames import build_frames
from packtune.analysis.ranking import rank
from packtune.search_spaces.spec import Spec
from packtune.store.folder import Folder, Manifest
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
        """Whether all that the spec asks for has been done."""
        return self._manifest.complete

    def __repr__(self) -> str:
        return f"<Sweep {self.location}: {len(self.configs)} configs, {len(self.runs)} runs>"


def load(location: Location) -> Sweep:
    """Open a sweep folder, finished or not, from a path or an object-store URI."""
    folder = Folder(location)
    manifest = folder.require_manifest()
    spec = manifest.read_spec()
    runs, history = build_frames(spec, folder.records())
    return Sweep(folder.location, runs, history, manifest, spec)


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
