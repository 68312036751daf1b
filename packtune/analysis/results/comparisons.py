"""Compares a sweep's configs: head to head, by performance profiles, and on matched runs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from packtune.analysis.measures import BROKEN
from packtune.analysis.objectives.fitness import run_fitness
from packtune.analysis.objectives.registry import OBJECTIVES, is_averaged_by_env, objective_of
from packtune.analysis.ranking.counted_runs import counted_runs
from packtune.analysis.results.frames import hashable
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import Strata, iqm, performance_profile
from packtune.analysis.uncertainty import Estimates
from packtune.search_spaces.schema.spec import RATING

LEADERS = 5
COSTS = ["steps_per_second", "peak_gpu_memory", "peak_host_memory", "gpu_seconds"]


def trained_runs(results: Results, with_extensions: bool = False) -> pd.DataFrame:
    """The runs that have ended with a result, without reruns, ready to be compared.

    `objective` holds their fitness. In that and in `score`, a broken run counts as the lowest.
    """
    spec, frames = results.spec, results.frames
    runs = frames.ranked if with_extensions else frames.at_budget
    runs = counted_runs(spec, runs[(runs["rerun"] == 0) & (runs["status"] != "skipped")])
    fitness, scores = (
        run_fitness(spec, runs, each, results.searched_runs) for each in (None, OBJECTIVES["score"])
    )
    objective = objective_of(spec)
    if objective.column == RATING:
        is_pending, guessed = objective.is_pending(spec, runs), objective.stand_ins(scores, runs)
        fitness = np.where(
            is_pending, np.where(runs["status"] == "pruned", guessed, np.nan), fitness
        )
    runs = runs.assign(objective=fitness, score=scores)
    # A config none of whose runs has a value has still lost.
    for name in ("objective", "score"):
        lowest = runs[name].groupby(runs["env"]).transform("min")
        runs[name] = runs[name].fillna(lowest.where(runs["status"].isin(BROKEN)))
    has_ended = (runs["status"] != "running") & runs["paused_at"].isna()
    return runs[has_ended & runs["objective"].notna()]


def samples_to_compare(results: Results, config_ids: Sequence[str]) -> list[Strata]:
    """Each config's runs' fitness by env, at the spec's budget unless all were extended alike.

    Where all have held-out seeds, those alone count: the search's seeds flatter its winners.
    """
    budgets = results.configs.set_index("config_id")["extended_to"][list(config_ids)]
    is_extended = budgets.notna().all() and budgets.nunique() == 1
    runs = trained_runs(results, is_extended)
    runs = runs[runs["extended_to"] == budgets.max()] if is_extended else runs
    runs = runs[runs["held_out"] == (set(config_ids) <= set(runs["config_id"][runs["held_out"]]))]
    own, envs = (runs[runs["config_id"] == each] for each in config_ids), results.spec.envs
    return [[each["objective"][each["env"] == env].to_numpy() for env in envs] for each in own]


def performance_profiles(
    results: Results, shares: np.ndarray
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Place thresholds at these `shares` of the range of fitness, for the leading configs.

    Returns the thresholds and, by config id, the share of its runs above each.
    """
    configs, thresholds = results.configs, shares
    if is_averaged_by_env(results.spec, objective_of(results.spec)):
        fitness = trained_runs(results)["objective"]
        thresholds = np.asarray(fitness.min() + shares * (fitness.max() - fitness.min()))
    configs = configs[(configs["status"] == "finished") & configs["objective"].notna()]
    ids = list(configs["config_id"][:LEADERS])
    samples = zip(ids, samples_to_compare(results, ids), strict=True) if ids else ()
    found = {n: performance_profile(each, thresholds) for n, each in samples if all(map(len, each))}
    return thresholds, found


def row_labels(columns: pd.DataFrame) -> np.ndarray:
    """A label to group by for each row: equal rows get equal labels."""
    return np.array([repr(row) for row in columns.to_numpy().tolist()], str)


def compare_values(results: Results, parameter: str) -> pd.DataFrame:
    """The table that `packtune.compare` returns, for a parameter that the sweep searches."""
    searched = results.spec.searched
    runs, rows = trained_runs(results), []
    if len(runs := runs[runs["status"] != "pruned"]):
        others = ["seed", "env", *(name for name in searched if name != parameter)]
        # Matching runs share an index. A column could collide with a user's parameter.
        runs = runs.set_axis(row_labels(runs[others]))
        labels = runs[parameter].map(repr)
        runs = runs[labels.groupby(level=0).transform("nunique") == labels.nunique()]
    listed = [repr(hashable(value)) for value in results.spec.params[parameter].values]
    groups = list(runs.groupby(runs[parameter].map(repr), sort=False)) if len(runs) else []
    groups.sort(key=lambda group: [*listed, group[0]].index(group[0]))
    for _, group in groups:
        group, base = (each.sort_index() for each in (group, groups[0][1]))
        changes = group["score"].to_numpy() - base["score"].to_numpy()
        scores = float(iqm(group["score"])), float(iqm(changes))
        interval, costs = Estimates.of([[changes]]).intervals()[0], (group[n].mean() for n in COSTS)
        rows.append([group[parameter].iloc[0], len(group), *scores, *interval, *costs])
    columns = [parameter, "runs", "score", "score_change", "change_low", "change_high", *COSTS]
    return pd.DataFrame(rows, columns=columns)
