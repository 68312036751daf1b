"""The tables that follow a ranking. Each appears only in the sweeps that it concerns."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.display import NO_SPREAD, Grid, cell, grid, numbers, ranges
from packtune.analysis.objectives.fitness import env_ranges
from packtune.analysis.objectives.registry import is_log_scaled, objective_of
from packtune.analysis.report.summary import settings_in_words
from packtune.analysis.results.comparisons import (
    compare_values,
    performance_profiles,
    profile_thresholds,
    samples_to_compare,
)
from packtune.analysis.results.importance import importance_table
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import improvement_interval, probability_of_improvement
from packtune.hyperparameters.values import format_size

LEADERS = 5
_THRESHOLDS = np.array([0, 0.25, 0.5, 0.75, 0.9])
_COMPARED = (
    "precision",
    "inference_precision",
    "num_gpus",
    "gpu_memory",
    "num_gpus_per_env_runner",
)


def tables(results: Results) -> dict[str, Grid]:
    """By their titles."""
    spec, found = results.spec, {}
    if results.configs["score"].notna().any():
        found["The winner's schedule and ancestry"] = _schedule(results)
        if spec.algorithms[1:]:
            found["The best config of each algorithm"] = _each_algorithm(results)
        if spec.envs[1:]:
            found[f"Each env: {objective_of(spec).label} (95% interval)"] = _each_env(results)
            found["The probability that rank 1 improves on each"] = _improvements(results)
            found["Performance profile: the share of runs"] = _profiles(results)
        found["Importance: the share of the variance that a parameter explains"] = _importances(
            results
        )
    return {title: each for title, each in (found | _on_matched_seeds(results)).items() if each[1]}


def _leaders(results: Results) -> pd.DataFrame:
    """The best configs, and the best of each algorithm. The index is their rank less one."""
    configs = results.configs[results.configs["score"].notna()]
    return configs[(configs.index < LEADERS) | ~configs["algorithm"].duplicated()]


class Stretch(NamedTuple):
    """A part of a run's training under one set of values, and the member that trained it."""

    generation: int
    from_step: float
    member: str
    values: dict[str, float]


def winners_schedule(results: Results) -> list[Stretch]:
    """Empty unless the sweep is population-based. Steps are those on the first env."""
    runs, winner = results.searched_runs, results.configs["config_id"][0]
    own = runs[(runs["config_id"] == winner) & (runs["env"] == results.spec.envs[0])]
    if not (changes := max(own["schedule"], key=len, default=())):
        return []
    history = results.history[results.history["run_id"].isin(own["run_id"])]
    steps = history.groupby("iteration")["steps"].mean().round()
    members = [*(each["parent"] for each in changes[1:]), winner]
    return [
        Stretch(each["generation"], float(steps.get(each["iteration"], 0)), member, each["values"])
        for each, member in zip(changes, members, strict=True)
    ]


def _schedule(results: Results) -> Grid:
    if not (stretches := winners_schedule(results)):
        return [], []
    columns = {
        "generation": [cell(each.generation) for each in stretches],
        "from step": [f"{each.from_step:,.0f}" for each in stretches],
        "trained as config": [each.member for each in stretches],
    }
    names = stretches[0].values
    return grid(columns | {n: [cell(each.values[n]) for each in stretches] for n in names})


def _each_algorithm(results: Results) -> Grid:
    best = results.configs[results.configs["score"].notna()].drop_duplicates("algorithm")
    counts = results.configs["algorithm"].value_counts()
    return grid(
        {
            "rank": [str(index + 1) for index in best.index],
            "settings": [settings_in_words(results, each) for each in best.to_dict("records")],
            "configs tried": [cell(int(counts[each])) for each in best["algorithm"]],
        }
    )


def _each_env(results: Results) -> Grid:
    spec, objective = results.spec, objective_of(results.spec)
    columns = {"env": [cell(env) for env in spec.envs]}
    if not is_log_scaled(spec, objective):
        ends = env_ranges(spec, objective, results.searched_runs)
        columns["normalised over"] = ranges(*zip(*(ends[env] for env in spec.envs), strict=True))
    for index, config in _leaders(results).iterrows():
        title = f"rank {index + 1}" + (f", {config['algorithm']}" if spec.algorithms[1:] else "")
        found = (results.ranking.on_envs[env].loc[config["config_id"]] for env in spec.envs)
        values, lows, highs = zip(*found, strict=True)
        columns[title] = [
            value if interval == "-" else f"{value} ({interval})"
            for value, interval in zip(numbers(values), ranges(lows, highs), strict=True)
        ]
    return grid(columns)


def _importances(results: Results) -> Grid:
    if len(found := importance_table(results)) < 2 or found["importance"].isna().all():
        return [], []
    return grid(
        {
            "parameter": [cell(name) for name in found.index],
            "share": ["unknown" if pd.isna(s) else f"{s:.0%}" for s in found["importance"]],
            "95% interval": [
                f"{math.floor(100 * low)}% to {math.ceil(100 * high)}%" if low < 1 else NO_SPREAD
                for low, high in found[["low", "high"]].to_numpy()
            ],
        }
    )


def _improvements(results: Results) -> Grid:
    leaders = _leaders(results)
    others = leaders[1:][leaders["status"][1:] == "finished"]
    if leaders["status"].iloc[0] != "finished" or not len(others):
        return [], []
    best = leaders["config_id"].iloc[0]
    pairs = [samples_to_compare(results, [best, other]) for other in others["config_id"]]
    return grid(
        {
            "rank": [str(index + 1) for index in others.index],
            "settings": [settings_in_words(results, each, 4) for each in others.to_dict("records")],
            "probability": numbers(round(probability_of_improvement(*each), 2) for each in pairs),
            "95% interval": ranges(*np.round([improvement_interval(*each) for each in pairs], 2).T),
        }
    )


def _profiles(results: Results) -> Grid:
    thresholds, ranks = profile_thresholds(results, _THRESHOLDS), list(results.configs["config_id"])
    profiles = performance_profiles(results, LEADERS, thresholds)
    columns = {"rank": [str(ranks.index(each) + 1) for each in profiles]}
    for at, threshold in enumerate(numbers(thresholds)):
        columns[f"above {threshold}"] = [f"{shares[at]:.0%}" for shares in profiles.values()]
    return grid(columns)


def _on_matched_seeds(results: Results) -> dict[str, Grid]:
    """A table of matched runs for each precision or GPU share parameter that the sweep searches."""
    grids = {}
    for name in [name for name in _COMPARED if name in results.spec.searched]:
        if len(rows := compare_values(results, name)) > 1:
            columns = {
                name: [cell(value) for value in rows[name]],
                "runs": [cell(count) for count in rows["runs"]],
                "score": numbers(rows["score"]),
                "change": numbers(rows["score_change"]),
                "95% interval": ranges(rows["change_low"], rows["change_high"]),
                "steps/s": numbers(rows["steps_per_second"]),
                "GPU-seconds": numbers(rows["gpu_seconds"]),
            }
            for title, column in (("GPU", "peak_gpu_memory"), ("host", "peak_host_memory")):
                sizes = ["-" if pd.isna(size) else format_size(size) for size in rows[column]]
                columns[f"{title} memory"] = sizes
            grids[f"{name} on matched seeds"] = grid(columns)
    return grids
