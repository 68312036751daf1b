"""Loads a sweep folder into data frames for analysis."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

import pandas as pd

from packtune.analysis.results.base import Results
from packtune.analysis.results.contents import Holdings
from packtune.analysis.results.frames import build_frames
from packtune.errors import BadInput
from packtune.store.files.locking import has_live_driver
from packtune.store.files.storage import Location
from packtune.store.folder import REPAIR, Folder
from packtune.store.inventory import Inventory

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Sweep(Results):
    """A loaded sweep: its `runs`, `history` and `configs` frames, its `best` config and its spec.

    docs/reference/results.md lists the frames' columns. In a notebook it shows its answer,
    verdicts, ranking and learning curves.
    """

    def plot(
        self,
        configs: str | int | Iterable[str | int] = (),
        column: str | None = None,
        by: Literal["steps", "seconds"] = "steps",
    ) -> "Figure":
        """Draw learning curves as a matplotlib figure, with a panel for each env.

        `configs` are ids, or ranks from 1; by default the best six. `column` is one of `history`.
        The figure needs no display, and pyplot does not hold it: show it as a cell's last
        expression, or call its `savefig`.
        """
        from packtune.analysis.report.curve_figure import CurveChoice, draw_curves

        named = (
            [configs] if isinstance(configs, str) or not isinstance(configs, Iterable) else configs
        )
        return draw_curves(self, CurveChoice(list(map(str, named)), column, by))

    def _repr_html_(self) -> str:
        from packtune.analysis.report.notebook import notebook_html

        return notebook_html(self)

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
    frames = build_frames(spec, inventory.records())
    runs, history, spec = frames.runs, frames.history, frames.spec
    if inventory.damaged:
        raise BadInput(*(f"{folder.location}: {damage}" for damage in inventory.damaged), REPAIR)
    holdings = Holdings(manifest, spec, inventory, runs[runs["rerun"] == 0], has_driver)
    return Sweep(folder.location, runs, history, manifest, spec, holdings, frames)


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
