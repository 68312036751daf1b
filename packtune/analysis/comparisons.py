"""Compares a sweep's configs: head to head, by parameter importance, and on matched runs."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from packtune.analysis.frames import hashable
from packtune.analysis.objectives.registry import OBJECTIVES
from packtune.analysis.statistics import (
    Strata,
    intervals,
    iqm,
    performance_profile,
    probability_of_improvement,
    variance_explained,
)
from packtune.analysis.sweep import Sweep
from packtune.analysis.utilities import run_utilities
from packtune.errors import BadInput, suggestion

COSTS = ["steps_per_second", "peak_gpu_memory", "peak_host_memory", "gpu_seconds"]


def _trained(sweep: Sweep, with_extensions: bool = False) -> pd.DataFrame:
    """The original runs that have ended with a result, with two columns added.

    `utility` is the objective's, and `counted` is the score, with a broken run as the lowest seen.
    """
    spec, runs = sweep._spec, sweep._frames.ranked if with_extensions else sweep._frames.at_budget
    runs = runs[(runs["rerun"] == 0) & (runs["status"] != "skipped")]
    utilities, scores = (
        run_utilities(spec, runs, each, sweep._searched_runs)
        for each in (None, OBJECTIVES["score"])
    )
    runs = runs.assign(utility=utilities, counted=scores)
    has_ended = (runs["status"] != "running") & runs["paused_at"].isna()
    return runs[has_ended & runs["utility"].notna()]


def samples_to_compare(sweep: Sweep, config_ids: Sequence[str]) -> list[Strata]:
    """These configs' utilities by env, at the spec's budget unless all were extended alike.

    Where all have held-out seeds, those alone count: the search's seeds flatter its winners.
    """
    budgets = sweep.configs.set_index("config_id")["extended_to"][list(config_ids)]
    is_extended = budgets.notna().all() and budgets.nunique() == 1
    runs = _trained(sweep, is_extended)
    runs = runs[runs["extended_to"] == budgets.max()] if is_extended else runs
    runs = runs[runs["held_out"] == (set(config_ids) <= set(runs["config_id"][runs["held_out"]]))]
    own = (runs[runs["config_id"] == config_id] for config_id in config_ids)
    return [
        [each["utility"][each["env"] == e].to_numpy() for e in sweep._spec.envs] for each in own
    ]


def probability_better(sweep: Sweep, first: str, second: str) -> float:
    """The chance that a seed of config `first` beats a seed of `second` on the sweep's objective.

    With several envs it is the mean over them: the probability of improvement. Held-out seeds
    count alone where both configs have them, and an extension only where both had the same.
    """
    for config_id in (first, second):
        if config_id not in (known := list(sweep.configs["config_id"])):
            raise BadInput(f"no config '{config_id}'; {suggestion(config_id, known)}")
    return probability_of_improvement(*samples_to_compare(sweep, [first, second]))


def performance_profiles(sweep: Sweep, count: int, thresholds: np.ndarray) -> dict[str, np.ndarray]:
    """By the id of each of the best configs, the share of its runs above each normalised value."""
    configs = sweep.configs[
        (sweep.configs["status"] == "finished") & sweep.configs["objective"].notna()
    ]
    ids = list(configs["config_id"][:count])
    samples = zip(ids, samples_to_compare(sweep, ids), strict=True) if ids else ()
    return {n: performance_profile(each, thresholds) for n, each in samples if all(map(len, each))}


def importances(sweep: Sweep) -> pd.Series:
    """For each searched parameter, the share of the variance in runs' ranks that it alone explains.

    The remainder up to 1 is seed noise and interactions. A sampled range is cut into equally full
    bins. A pruned run ranks by its result when it was pruned.
    """
    runs = _trained(sweep)
    runs, spec, shares = runs[~runs["held_out"]], sweep._spec, {}
    # A population's final values are not those that it trained with.
    if len(runs) and not runs["schedule"].map(len).any():
        ranks = runs["utility"].groupby(runs["env"]).rank()
        draws = _labels(runs[[name for name in spec.searched if spec.params[name].sampled]])
        for name in spec.searched:
            if spec.params[name].sampled:
                shares[name] = _sampled_share(ranks, draws, runs[name], spec.params[name].form)
            else:
                shares[name] = variance_explained(ranks, _labels(runs[[name]]))
    return pd.Series(shares, dtype=float, name="importance").sort_values(ascending=False)


def _labels(columns: pd.DataFrame) -> np.ndarray:
    """A label to group by for each row: equal rows get equal labels."""
    return np.array([repr(row) for row in columns.to_numpy().tolist()], str)


def _sampled_share(ranks: pd.Series, draws: np.ndarray, values: pd.Series, form: str) -> float:
    """The importance of one sampled parameter.

    The runs of one draw agree on every sampled value, so they are one observation: counted singly,
    they would lend each parameter the effect of the others.
    """
    means, values = ranks.groupby(draws).mean(), values.groupby(draws).first()
    bins = max(2, min(8, math.isqrt(len(means))))
    if form != "choice" and values.nunique() > bins:
        values = pd.qcut(values.astype(float), bins, labels=False, duplicates="drop")
    parts = [
        variance_explained(ranks, draws),
        variance_explained(means, _labels(values.to_frame())),
    ]
    return np.nan if np.isnan(parts).all() else float(np.nanprod(parts))


def compare(sweep: Sweep, parameter: str = "precision") -> pd.DataFrame:
    """Compare the values of one searched parameter on matched runs, with a row for each value.

    Runs match when they differ in that parameter alone, and count only where every value has one.
    `score_change` is against the first value, with its 95% interval.
    """
    searched = sweep._spec.searched
    if parameter not in searched:
        raise BadInput(f"'{parameter}' is not searched; {suggestion(parameter, searched)}")
    runs, rows = _trained(sweep), []
    if len(runs := runs[runs["status"] != "pruned"]):
        others = ["seed", "env", *(name for name in searched if name != parameter)]
        runs = runs.assign(match=_labels(runs[others]))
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
            *intervals([changes])[0],
        ]
        rows.append(row + [group[cost].mean() if len(group) else np.nan for cost in COSTS])
    columns = [parameter, "runs", "score", "score_change", "change_low", "change_high", *COSTS]
    return pd.DataFrame(rows, columns=columns)
