"""Computes the fitness of runs and configs: the objective on one scale across all envs."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from packtune.analysis.measures import BROKEN, MEASURES, is_broken
from packtune.analysis.objectives.base import Objective, Runs
from packtune.analysis.objectives.registry import (
    has_given_ranges,
    is_averaged_by_env,
    is_log_scaled,
    is_scaled,
    objective_of,
)
from packtune.analysis.statistics import Strata
from packtune.analysis.uncertainty import (
    UNBOUNDED,
    Estimates,
    variance_of_iqm,
    variance_of_mean_iqm,
)
from packtune.search_spaces.schema.spec import Spec


def _by_env(spec: Spec, runs: Runs) -> list[tuple[str, np.ndarray, Runs]]:
    """Split runs by env. Gives each env, a mask of the runs on it, and those runs."""
    names = ["config_id", "env", "status", "score", "steps", *MEASURES, *spec.result_columns]
    columns = {name: np.asarray(runs[name]) for name in names}
    masks = {env: columns["env"].astype(object) == env for env in spec.envs}
    return [(env, at, {n: each[at] for n, each in columns.items()}) for env, at in masks.items()]


def env_ranges(spec: Spec, objective: Objective, runs: Runs) -> dict[str, tuple[float, float]]:
    """The low and high value between which each env's results are normalised.

    They are `score_ranges`, or else the extremes among these runs. Only a folder with version 1 of
    the defaults ranks by the extremes, which move with every further config.
    """
    if has_given_ranges(spec, objective):
        return {env: (low, high) for env, (low, high) in spec.score_ranges.items()}
    ranges = {}
    for env, _, own in _by_env(spec, runs):
        values = objective.sign * objective.fitness(spec, own)[~is_broken(own)]
        ended = np.isin(own["status"], ("finished", "pruned"))[~is_broken(own)]
        # A run that has only begun would set the low end.
        values = values[np.isfinite(values) & (ended | ~ended.any())]
        ranges[env] = (values.min(), values.max()) if len(values) else (np.nan, np.nan)
    return ranges


def _fitness_on_one_env(spec: Spec, runs: Runs, objective: Objective) -> np.ndarray:
    """Unscaled fitness. A run without a value counts as the worst that its own config has had."""
    fitness = objective.fitness(spec, runs)
    lacking = is_broken(runs) | ~np.isfinite(objective.values(spec, runs))
    if spec.has_first_defaults or not lacking.any():
        return fitness
    columns = {name: np.asarray(runs[name]) for name in runs}
    for rows in _rows_by_config(runs).values():
        if lacking[rows].any():
            own = {name: each[rows] for name, each in columns.items()}
            fitness[rows] = objective.fitness(spec, own)
    return fitness


def run_fitness(
    spec: Spec, runs: Runs, objective: Objective | None = None, reference: Runs | None = None
) -> np.ndarray:
    """Compute each run's fitness under an objective, by default the spec's.

    With several envs it is normalised: 0 at the worse end of its env's range, and 1 at the better.
    Without ranges it is sign(x) ln(1 + |x|). `reference` are the runs for `env_ranges`.
    """
    objective = objective or objective_of(spec)
    if not is_scaled(spec, objective):
        return _fitness_on_one_env(spec, runs, objective)
    scaled, on_each = np.full(len(runs["env"]), np.nan), _by_env(spec, runs)
    for _, at, own in on_each:
        scaled[at] = _fitness_on_one_env(spec, own, objective)
    if is_log_scaled(spec, objective):
        return np.sign(scaled) * np.log1p(np.abs(scaled))
    ranges = env_ranges(spec, objective, runs if reference is None else reference)
    for env, at, _ in on_each:
        worse, better = np.sort(objective.sign * np.array(ranges[env]))
        scaled[at] = (scaled[at] - worse) / (better - worse or 1)
    # An env on which no run has a value must not hide the others.
    return scaled if np.isnan(scaled).all() else np.nan_to_num(scaled)


def aggregate_runs(spec: Spec, objective: Objective, strata: Strata) -> float:
    """A config's fitness from those of its runs on each env.

    Logarithms and ratings lie at another height on each env, so trimming them together would drop
    whole envs.
    """
    if is_averaged_by_env(spec, objective):
        return float(np.mean([objective.aggregate(each) for each in strata]))
    return float(objective.aggregate(np.concatenate(strata)))


def fitness_bounds(spec: Spec, objective: Objective) -> tuple[float, float]:
    """The objective's `bounds` on the scale of `run_fitness`."""
    ends = objective.sign * np.array(objective.bounds(spec), float)
    if is_log_scaled(spec, objective):
        ends = np.sign(ends) * np.log1p(np.abs(ends))
    elif is_scaled(spec, objective):
        if not has_given_ranges(spec, objective):
            return UNBOUNDED
        worse, better = np.sort(objective.sign * np.array(list(spec.score_ranges.values()))).T
        ends = (ends[:, None] - worse) / (better - worse)
    return float(ends.min()) + 0.0, float(ends.max()) + 0.0


def config_estimates(spec: Spec, objective: Objective, samples: Sequence[Strata]) -> Estimates:
    """Each config's fitness with its noise. `samples` has its runs' fitness on each env."""
    variance = variance_of_mean_iqm if is_averaged_by_env(spec, objective) else variance_of_iqm
    value = functools.partial(aggregate_runs, spec, objective)
    return Estimates.of(samples, value, variance, fitness_bounds(spec, objective))


def _rows_by_config(runs: Runs) -> dict[str, list[int]]:
    rows = defaultdict(list)
    for row, config_id in enumerate(runs["config_id"]):
        rows[config_id].append(row)
    return rows


def _rows_by_env(runs: Runs, rows: list[int]) -> list[list[int]]:
    envs = dict.fromkeys(runs["env"][row] for row in rows)
    return [[row for row in rows if runs["env"][row] == env] for env in envs]


def config_fitness(
    spec: Spec, runs: Runs, objective: Objective | None = None
) -> dict[str, float | None]:
    """Fitness by config id, under an objective that is by default the spec's first.

    It is None for a config that was skipped, quit early, broke often or has no value.
    """
    objective = objective or objective_of(spec)
    fitness, broken, found = run_fitness(spec, runs, objective), is_broken(runs), {}
    for config_id, rows in _rows_by_config(runs).items():
        value = aggregate_runs(spec, objective, [fitness[at] for at in _rows_by_env(runs, rows)])
        is_sound = any(runs["status"][row] not in (*BROKEN, "skipped") for row in rows)
        is_sound &= spec.has_first_defaults or broken[rows].mean() <= spec.checks.allow_broken
        is_sound &= not any(runs["ended_early"][row] for row in rows)
        found[config_id] = value if is_sound and math.isfinite(value) else None
    return found


def undecided_configs(spec: Spec, runs: Runs) -> set[str]:
    """The configs that a search must not judge yet: no run has ended an episode, or broken.

    On a logarithmic scale it is enough that this holds on one env, as the config then has no value.
    """
    objective = objective_of(spec)
    has_value = np.isfinite(objective.values(spec, runs)) | is_broken(runs)
    is_open = np.array([score is None for score in runs["score"]]) & ~has_value
    on_envs = any if is_log_scaled(spec, objective) else all
    return {
        config_id
        for config_id, rows in _rows_by_config(runs).items()
        if on_envs(is_open[at].all() for at in _rows_by_env(runs, rows))
    }
