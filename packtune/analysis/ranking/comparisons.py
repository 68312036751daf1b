"""Compares a sweep's configs: head to head, by performance profiles, and on matched runs."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from packtune.analysis.objectives.registry import OBJECTIVES, is_log_scaled, objective_of
from packtune.analysis.ranking.copies import without_copies
from packtune.analysis.ranking.scales import run_utilities
from packtune.analysis.ranking.statistics import (
    Strata,
    iqm,
    performance_profile,
    probability_of_improvement,
)
from packtune.analysis.ranking.uncertainty import Estimates
from packtune.analysis.results.base import Results
from packtune.analysis.results.frames import hashable
from packtune.analysis.results.measures import BROKEN
from packtune.errors import BadInput, suggestion

COSTS = ["steps_per_second", "peak_gpu_memory", "peak_host_memory", "gpu_seconds"]


def trained_runs(sweep: Results, with_extensions: bool = False) -> pd.DataFrame:
    """The original runs that have ended with a result, with two columns added.

    `utility` is the objective's, and `counted` is the score, with a broken run as the lowest seen.
    """
    spec, runs = sweep._spec, sweep._frames.ranked if with_extensions else sweep._frames.at_budget
    runs = without_copies(spec, runs[(runs["rerun"] == 0) & (runs["status"] != "skipped")])
    utilities, scores = (
        run_utilities(spec, runs, each, sweep._searched_runs)
        for each in (None, OBJECTIVES["score"])
    )
    runs = runs.assign(utility=utilities, counted=scores)
    # A config none of whose runs has a value has still lost.
    for name in ("utility", "counted"):
        lowest = runs[name].groupby(runs["env"]).transform("min")
        runs[name] = runs[name].fillna(lowest.where(runs["status"].isin(BROKEN)))
    has_ended = (runs["status"] != "running") & runs["paused_at"].isna()
    return runs[has_ended & runs["utility"].notna()]


def samples_to_compare(sweep: Results, config_ids: Sequence[str]) -> list[Strata]:
    """These configs' utilities by env, at the spec's budget unless all were extended alike.

    Where all have held-out seeds, those alone count: the search's seeds flatter its winners.
    """
    budgets = sweep.configs.set_index("config_id")["extended_to"][list(config_ids)]
    is_extended = budgets.notna().all() and budgets.nunique() == 1
    runs = trained_runs(sweep, is_extended)
    runs = runs[runs["extended_to"] == budgets.max()] if is_extended else runs
    runs = runs[runs["held_out"] == (set(config_ids) <= set(runs["config_id"][runs["held_out"]]))]
    own = (runs[runs["config_id"] == config_id] for config_id in config_ids)
    return [
        [each["utility"][each["env"] == e].to_numpy() for e in sweep._spec.envs] for each in own
    ]


def probability_better(sweep: Results, first: str, second: str) -> float:
    """The chance that a seed of config `first` beats a seed of `second` on the sweep's objective.

    With several envs it is the mean over them: the probability of improvement. Held-out seeds
    count alone where both configs have them, and an extension only where both had the same.
    """
    for config_id in (first, second):
        if config_id not in (known := list(sweep.configs["config_id"])):
            raise BadInput(f"no config '{config_id}'; {suggestion(config_id, known)}")
    return probability_of_improvement(*samples_to_compare(sweep, [first, second]))


def profile_thresholds(sweep: Results, shares: np.ndarray) -> np.ndarray:
    """The values at these shares of the scale: that is 0 to 1, or else the span of the runs."""
    if not is_log_scaled(sweep._spec, objective_of(sweep._spec)):
        return shares
    utilities = trained_runs(sweep)["utility"]
    return np.asarray(utilities.min() + shares * (utilities.max() - utilities.min()))


def performance_profiles(
    sweep: Results, count: int, thresholds: np.ndarray
) -> dict[str, np.ndarray]:
    """By the id of each of the best configs, the share of its runs above each threshold."""
    configs = sweep.configs[
        (sweep.configs["status"] == "finished") & sweep.configs["objective"].notna()
    ]
    ids = list(configs["config_id"][:count])
    samples = zip(ids, samples_to_compare(sweep, ids), strict=True) if ids else ()
    return {n: performance_profile(each, thresholds) for n, each in samples if all(map(len, each))}


def row_labels(columns: pd.DataFrame) -> np.ndarray:
    """A label to group by for each row: equal rows get equal labels."""
    return np.array([repr(row) for row in columns.to_numpy().tolist()], str)


def compare(sweep: Results, parameter: str = "precision") -> pd.DataFrame:
    """Compare the values of one searched parameter on matched runs, with a row for each value.

    Runs match when they differ in that parameter alone, and count only where every value has one.
    `score_change` is against the first value, with its 95% interval.
    """
    searched = sweep._spec.searched
    if parameter not in searched:
        raise BadInput(f"'{parameter}' is not searched; {suggestion(parameter, searched)}")
    runs, rows = trained_runs(sweep), []
    if len(runs := runs[runs["status"] != "pruned"]):
        others = ["seed", "env", *(name for name in searched if name != parameter)]
        runs = runs.assign(match=row_labels(runs[others]))
        labels = runs[parameter].map(repr)
        runs = runs[labels.groupby(runs["match"]).transform("nunique") == labels.nunique()]
    listed = [repr(hashable(value)) for value in sweep._spec.params[parameter].values]
    groups = list(runs.groupby(runs[parameter].map(repr), sort=False)) if len(runs) else []
    groups.sort(key=lambda group: [*listed, group[0]].index(group[0]))
    for _, group in groups:
        group, base = (each.sort_values("match") for each in (group, groups[0][1]))
        changes = group["counted"].to_numpy() - base["counted"].to_numpy()
        row = [
            group[parameter].iloc[0],
            len(group),
            float(iqm(group["counted"])),
            float(iqm(changes)),
            *Estimates.of([[changes]]).intervals()[0],
        ]
        rows.append(row + [group[cost].mean() if len(group) else np.nan for cost in COSTS])
    columns = [parameter, "runs", "score", "score_change", "change_low", "change_high", *COSTS]
    return pd.DataFrame(rows, columns=columns)
