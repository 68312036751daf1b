"""Compares a sweep's configs: head to head, by performance profiles, and on matched runs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from packtune.analysis.measures import BROKEN
from packtune.analysis.objectives.fitness import run_fitness
from packtune.analysis.objectives.registry import OBJECTIVES, is_log_scaled, objective_of
from packtune.analysis.ranking.identical_seeds import without_copies
from packtune.analysis.results.frames import hashable
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import (
    Strata,
    iqm,
    performance_profile,
)
from packtune.analysis.uncertainty import Estimates

COSTS = ["steps_per_second", "peak_gpu_memory", "peak_host_memory", "gpu_seconds"]


def trained_runs(results: Results, with_extensions: bool = False) -> pd.DataFrame:
    """The original runs that have ended with a result, with two columns added.

    `fitness` is the objective's, and `counted` is the score, with a broken run as the lowest seen.
    """
    spec, runs = (
        results.spec,
        results.frames.ranked if with_extensions else results.frames.at_budget,
    )
    runs = without_copies(spec, runs[(runs["rerun"] == 0) & (runs["status"] != "skipped")])
    fitness, scores = (
        run_fitness(spec, runs, each, results.searched_runs) for each in (None, OBJECTIVES["score"])
    )
    runs = runs.assign(objective=fitness, score=scores)
    # A config none of whose runs has a value has still lost.
    for name in ("objective", "score"):
        lowest = runs[name].groupby(runs["env"]).transform("min")
        runs[name] = runs[name].fillna(lowest.where(runs["status"].isin(BROKEN)))
    has_ended = (runs["status"] != "running") & runs["paused_at"].isna()
    return runs[has_ended & runs["objective"].notna()]


def samples_to_compare(results: Results, config_ids: Sequence[str]) -> list[Strata]:
    """These configs' fitness by env, at the spec's budget unless all were extended alike.

    Where all have held-out seeds, those alone count: the search's seeds flatter its winners.
    """
    budgets = results.configs.set_index("config_id")["extended_to"][list(config_ids)]
    is_extended = budgets.notna().all() and budgets.nunique() == 1
    runs = trained_runs(results, is_extended)
    runs = runs[runs["extended_to"] == budgets.max()] if is_extended else runs
    runs = runs[runs["held_out"] == (set(config_ids) <= set(runs["config_id"][runs["held_out"]]))]
    own = (runs[runs["config_id"] == config_id] for config_id in config_ids)
    return [
        [each["objective"][each["env"] == e].to_numpy() for e in results.spec.envs] for each in own
    ]


def profile_thresholds(results: Results, shares: np.ndarray) -> np.ndarray:
    """The values at these shares of the scale: that is 0 to 1, or else the span of the runs."""
    if not is_log_scaled(results.spec, objective_of(results.spec)):
        return shares
    fitness = trained_runs(results)["objective"]
    return np.asarray(fitness.min() + shares * (fitness.max() - fitness.min()))


def performance_profiles(
    results: Results, count: int, thresholds: np.ndarray
) -> dict[str, np.ndarray]:
    """By the id of each of the best configs, the share of its runs above each threshold."""
    configs = results.configs[
        (results.configs["status"] == "finished") & results.configs["objective"].notna()
    ]
    ids = list(configs["config_id"][:count])
    samples = zip(ids, samples_to_compare(results, ids), strict=True) if ids else ()
    return {n: performance_profile(each, thresholds) for n, each in samples if all(map(len, each))}


def row_labels(columns: pd.DataFrame) -> np.ndarray:
    """A label to group by for each row: equal rows get equal labels."""
    return np.array([repr(row) for row in columns.to_numpy().tolist()], str)


def compare_values(results: Results, parameter: str) -> pd.DataFrame:
    """The table that `packtune.compare` returns, for a parameter that the sweep searches."""
    searched = results.spec.searched
    runs, rows = trained_runs(results), []
    if len(runs := runs[runs["status"] != "pruned"]):
        others = ["seed", "env", *(name for name in searched if name != parameter)]
        runs = runs.assign(match=row_labels(runs[others]))
        labels = runs[parameter].map(repr)
        runs = runs[labels.groupby(runs["match"]).transform("nunique") == labels.nunique()]
    listed = [repr(hashable(value)) for value in results.spec.params[parameter].values]
    groups = list(runs.groupby(runs[parameter].map(repr), sort=False)) if len(runs) else []
    groups.sort(key=lambda group: [*listed, group[0]].index(group[0]))
    for _, group in groups:
        group, base = (each.sort_values("match") for each in (group, groups[0][1]))
        changes = group["score"].to_numpy() - base["score"].to_numpy()
        row = [
            group[parameter].iloc[0],
            len(group),
            float(iqm(group["score"])),
            float(iqm(changes)),
            *Estimates.of([[changes]]).intervals()[0],
        ]
        rows.append(row + [group[cost].mean() if len(group) else np.nan for cost in COSTS])
    columns = [parameter, "runs", "score", "score_change", "change_low", "change_high", *COSTS]
    return pd.DataFrame(rows, columns=columns)
