"""Learning curves: which columns of history can be drawn, and a config's curve over its seeds."""

from typing import NamedTuple

import numpy as np

from packtune.analysis.ranking.statistics import iqm
from packtune.analysis.results.base import Results
from packtune.store.runs.scores import SCORED_EPISODES

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
"""Okabe and Ito's, which stay apart under colour blindness."""
_POINTS = 200
_NOT_RESULTS = ("rerun", "iteration", "steps", "seconds", SCORED_EPISODES)


class Band(NamedTuple):
    """At each x, the interquartile mean over seeds, the lowest seed and the highest."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def plottable_columns(sweep: Results) -> list[str]:
    """The columns of `history` that hold numbers. The one to show by default comes first."""
    numeric = sweep.history.select_dtypes("number").columns
    leading = [name for name in (sweep._spec.objective, "score") if name in numeric]
    return list(dict.fromkeys([*leading, *(n for n in numeric if n not in _NOT_RESULTS)]))


def band(sweep: Results, config_id: str, env: str, column: str, by: str) -> Band | None:
    """Over the search's seeds. A run that has ended is held at its last value."""
    runs, history = sweep._searched_runs, sweep.history
    ids = runs["run_id"][(runs["config_id"] == config_id) & (runs["env"] == env)]
    own = history[history["run_id"].isin(ids) & (history["rerun"] == 0)]
    if not len(own := own[np.isfinite(own[column])]):
        return None
    x = np.unique(np.linspace(own[by].min(), own[by].max(), _POINTS))
    seeds = np.array([np.interp(x, each[by], each[column]) for _, each in own.groupby("run_id")])
    return Band(x, iqm(seeds.T), seeds.min(axis=0), seeds.max(axis=0))
