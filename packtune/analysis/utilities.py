"""Puts runs on one scale, on which higher is better, also where they trained on different envs."""

import math
from collections import defaultdict

import numpy as np

from packtune.analysis.measures import BROKEN, MEASURES, is_broken
from packtune.analysis.objectives.base import Objective, Runs
from packtune.analysis.objectives.registry import objective_of
from packtune.search_spaces.spec import Spec

Ranges = dict[str, tuple[float, float]]


def _by_env(spec: Spec, runs: Runs) -> list[tuple[str, np.ndarray, Runs]]:
    """Each env, which of the runs are on it, and those runs."""
    names = ["status", "score", "steps", *MEASURES, *spec.result_columns]
    envs, columns = np.asarray(runs["env"], object), {n: np.asarray(runs[n]) for n in names}
    masks = {env: envs == env for env in spec.envs}
    return [(env, at, {n: each[at] for n, each in columns.items()}) for env, at in masks.items()]


def has_given_ranges(spec: Spec, objective: Objective) -> bool:
    """`score_ranges` are in the unit of the spec's objective."""
    own = objective_of(spec)
    is_alike = objective.label == own.label or (objective.is_return and own.is_return)
    return bool(spec.score_ranges) and is_alike


def env_ranges(spec: Spec, objective: Objective, runs: Runs) -> Ranges:
    """Each env's low and high value: those of the spec, or else the extremes among these runs."""
    if has_given_ranges(spec, objective):
        return {env: (low, high) for env, (low, high) in spec.score_ranges.items()}
    ranges = {}
    for env, _, own in _by_env(spec, runs):
        values = objective.sign * objective.utilities(spec, own)[~is_broken(own)]
        ended = np.isin(own["status"], ("finished", "pruned"))[~is_broken(own)]
        # A run that has only begun would set the low end.
        values = values[np.isfinite(values) & (ended | ~ended.any())]
        ranges[env] = (values.min(), values.max()) if len(values) else (np.nan, np.nan)
    return ranges


def run_utilities(
    spec: Spec, runs: Runs, objective: Objective | None = None, reference: Runs | None = None
) -> np.ndarray:
    """Each run's utility under an objective, by default the spec's.

    With several envs it is normalised: 0 at the worse end of its env's range, and 1 at the better.
    The ranges are those of `reference`, or of the runs themselves.
    """
    objective = objective or objective_of(spec)
    if len(spec.envs) == 1:
        return objective.utilities(spec, runs)
    ranges = env_ranges(spec, objective, runs if reference is None else reference)
    normalised = np.full(len(runs["env"]), np.nan)
    for env, at, own in _by_env(spec, runs):
        worse, better = np.sort(objective.sign * np.array(ranges[env]))
        normalised[at] = (objective.utilities(spec, own) - worse) / (better - worse or 1)
    # An env on which no run has a value must not hide the others.
    return normalised if np.isnan(normalised).all() else np.nan_to_num(normalised)


def _rows_by_config(runs: Runs) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, config_id in enumerate(runs["config_id"]):
        rows[config_id].append(row)
    return rows


def config_utilities(spec: Spec, runs: Runs) -> dict[str, float | None]:
    """What a search decides by. None for a config whose runs all broke or were skipped."""
    objective, utilities, found = objective_of(spec), run_utilities(spec, runs), {}
    for config_id, rows in _rows_by_config(runs).items():
        value = float(objective.aggregate(utilities[rows]))
        is_sound = any(runs["status"][row] not in (*BROKEN, "skipped") for row in rows)
        found[config_id] = value if is_sound and math.isfinite(value) else None
    return found


def undecided_configs(spec: Spec, runs: Runs) -> set[str]:
    """Those that have neither finished an episode nor broken yet. One may be the best of all."""
    has_value = np.isfinite(objective_of(spec).values(spec, runs)) | is_broken(runs)
    return {
        config_id
        for config_id, rows in _rows_by_config(runs).items()
        if all(runs["score"][row] is None and not has_value[row] for row in rows)
    }
