"""What a run's learning curve says beyond its last point, and what a run is worth to a search."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from packtune.search_spaces.spec import Spec

MEASURES = ["auc", "steps_to_target", "seconds_to_target", "lowest_score"]
BROKEN = ("diverged", "failed")


def measures(spec: Spec, history: Mapping[str, Any]) -> dict[str, float]:
    """`auc` is the mean of the score over steps. A run that stopped at its reward is held at its
    last score up to the step budget, so that stopping early costs it nothing."""
    found = dict.fromkeys(MEASURES, np.nan)
    if not len(history.get("steps", ())):
        return found
    steps, seconds, scores, episodes = (
        np.asarray(history[column], float) for column in ("steps", "seconds", "score", "episodes")
    )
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


def counted(runs: Mapping[str, Any], column: str) -> np.ndarray:
    """A score as it counts for a config. A run that broke, or finished no episode, gets the lowest
    score that any of these runs had at any time. `runs` maps column names to sequences."""
    values, lowest = np.asarray(runs[column], float), np.asarray(runs["lowest_score"], float)
    floor = np.nanmin(lowest) if np.isfinite(lowest).any() else np.nan
    return np.where(_broken(runs) | ~np.isfinite(values), floor, values)


def _broken(runs: Mapping[str, Any]) -> np.ndarray:
    return np.array([status in BROKEN for status in runs["status"]], bool)


def worth(spec: Spec, runs: Mapping[str, Any]) -> np.ndarray:
    """Each run's value of the spec's objective; higher is better.

    Steps to the target count negatively. A run that misses it counts as one to two step budgets,
    by how far it fell short, so that a search has a slope to follow before anything succeeds.
    """
    if spec.objective != "steps_to_target":
        return counted(runs, spec.objective)
    assert spec.target is not None
    scores, steps = counted(runs, "score"), np.asarray(runs["steps_to_target"], float)
    budget = max([spec.stop.steps or 0, *runs["steps"]])
    span = max(spec.target - min(counted(runs, "lowest_score"), default=0), 1e-12)
    missed = budget * (1 + np.clip((spec.target - scores) / span, 0, 1))
    return -np.where(np.isfinite(steps) & ~_broken(runs), steps, missed)
