"""When `method: auto` prunes a new config: once it is clearly behind every good run so far.

The bars follow the runs that ended well, and not the median. So where good runs start slowly, the
bars are low. Where the better configs were not ahead at all, there is no bar.
"""

import math
from collections.abc import Sequence

import numpy as np

from packtune.analysis.objectives.registry import training_objective_of
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.store.folder import Folder
from packtune.sweeps.searches.auto.attempts import Attempt

# Where the bars stand, as parts of `stop.steps`.
_PARTS = (0.25, 0.5, 0.75)
# The good runs are this share of the finished ones. A bar lies so many deviations below them all.
_GOOD, _FEWEST_GOOD, _MARGIN = 0.35, 3, 0.3


def heights(curves: np.ndarray, merits: np.ndarray) -> np.ndarray:
    """The bar at each point, or NaN for none, from finished runs' fitness there: [runs, points].

    `merits` say how good each of those runs' configs is.
    """
    if len(curves) <= _FEWEST_GOOD:
        return np.full(curves.shape[1], np.nan)
    count = max(_FEWEST_GOOD, int(_GOOD * len(curves)))
    lowest = curves[np.argsort(-merits, kind="stable")[:count]].min(axis=0)
    known = np.ma.masked_invalid(curves)
    foretells = ((merits - merits.mean())[:, None] * known.anom(axis=0)).sum(axis=0).filled(0) > 0
    return np.where(foretells, lowest - _MARGIN * known.std(axis=0).filled(np.nan), np.nan)


class BarSetter:
    """Sets a round's bars from the stored curves of a sweep with one env and `stop.steps`."""

    def __init__(self, spec: Spec, folder: Folder) -> None:
        self._spec, self._folder = spec, folder
        self._points = [math.ceil(part * (spec.stop.steps or 0)) for part in _PARTS]
        self._curves: dict[str, np.ndarray] = {}

    def bars(self, finished: Sequence[Attempt], merits: np.ndarray) -> list[list[float]]:
        """Pairs of steps and the least fitness with which a run goes on there."""
        curves = np.array([self._curve(each.runs[0]) for each in finished])
        found = zip(self._points, heights(curves, merits).tolist(), strict=True)
        return [[steps, bar] for steps, bar in found if math.isfinite(bar)]

    def _curve(self, run: Run) -> np.ndarray:
        """A run's fitness as it passed each point, or its last if it had stopped by then."""
        if run.key not in self._curves:
            record, column = self._folder.record(run.key), self._spec.training_column
            history = record.history if record and column in record.history else {}
            steps, values = history.get("steps", [0]), history.get(column, [None])
            rows = np.searchsorted(steps, self._points).clip(max=len(steps) - 1)
            sign = training_objective_of(self._spec).sign
            self._curves[run.key] = sign * np.array([values[row] for row in rows], float)
        return self._curves[run.key]
