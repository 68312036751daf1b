"""Summary measures of a run's learning curve, and the score that stands in for a broken run's."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from packtune.search_spaces.spec import Spec

MEASURES = [
    *("compared_score", "compared_steps", "auc"),
    *("steps_to_target", "seconds_to_target", "lowest_score"),
]
BROKEN = ("diverged", "failed")
_CURVE = ("steps", "seconds", "score", "episodes")


def cut_at(curve: np.ndarray, step: int) -> np.ndarray:
    """End a curve exactly at a step. Its first row holds the steps, and each column is a point.

    The last point lies on the line between the iterations on either side. That gives the run no
    unearned credit, since a batch's episodes are played by the policy from before that batch.
    """
    crossing = int(np.searchsorted(curve[0], step))
    if crossing == curve.shape[1]:
        return curve
    after = curve[:, crossing]
    before = curve[:, crossing - 1] if crossing else np.array([0, 0, np.nan, 0])
    point = after + (before - after) * (after[0] - step) / (after[0] - before[0])
    point[0] = step
    return np.column_stack([curve[:, :crossing], np.where(np.isnan(point), after, point)])


def measures(spec: Spec, history: Mapping[str, Any], rung: int | None = None) -> dict[str, float]:
    """The `MEASURES` of one run's history; NaN for those that it does not have.

    Where batch sizes differ, the history counts only up to `stop.steps`, or up to the run's `rung`.

    `auc` is the mean of the score over steps. A run that stopped at its reward is held at its last
    score up to the step budget, so that stopping early costs it nothing.
    """
    found = dict.fromkeys(MEASURES, np.nan) | {"compared_steps": 0.0}
    if not len(history.get("steps", ())):
        return found
    curve = np.array([history[column] for column in _CURVE], float)
    if (budget := rung or spec.stop.steps) and spec.searches_batch_size:
        curve = cut_at(curve, budget)
    steps, seconds, scores, episodes = curve
    found["compared_score"], found["compared_steps"] = scores[-1], steps[-1]
    met = (episodes >= spec.stop.window) & (
        scores >= (np.inf if spec.target is None else spec.target)
    )
    if met.any():
        found["steps_to_target"], found["seconds_to_target"] = steps[met][0], seconds[met][0]
    widths, scored = np.diff(steps, prepend=0), np.isfinite(scores)
    if met[-1] and spec.stop.reward is not None:
        widths[-1] += max((spec.stop.steps or 0) - steps[-1], 0)
    if widths[scored].sum():
        found["auc"] = float(widths[scored] @ scores[scored] / widths[scored].sum())
        found["lowest_score"] = float(scores[scored].min())
    return found


def is_broken(runs: Mapping[str, Any]) -> np.ndarray:
    """Which runs diverged or failed. `runs` maps the names of columns to their values."""
    return np.array([status in BROKEN for status in runs["status"]], bool)


def lowest_score_seen(runs: Mapping[str, Any]) -> float:
    """The lowest score that any of these runs had at any time."""
    lowest = np.asarray(runs["lowest_score"], float)
    return float(np.nanmin(lowest)) if np.isfinite(lowest).any() else np.nan


def with_broken_as_lowest(runs: Mapping[str, Any], column: str) -> np.ndarray:
    """A column of scores, with the lowest seen filled in for runs that broke or have no score."""
    values = np.asarray(runs[column], float)
    return np.where(is_broken(runs) | ~np.isfinite(values), lowest_score_seen(runs), values)
