"""The tables that follow the ranking, in every format of the report.

To add one, write a function that yields its title and its grid, and list it in `TABLES`.
"""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from packtune.analysis.display import Grid, cell, grid, numbers, ranges
from packtune.analysis.objectives.fitness import env_ranges
from packtune.analysis.objectives.registry import is_averaged_by_env, objective_of
from packtune.analysis.report.front import front_table
from packtune.analysis.report.games import games_table
from packtune.analysis.report.labels import settings_in_words
from packtune.analysis.report.parameters import parameter_table
from packtune.analysis.report.schedules import winners_schedule
from packtune.analysis.results.comparisons import (
    LEADERS,
    compare_values,
    performance_profiles,
    samples_to_compare,
)
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import improvement_interval, probability_of_improvement
from packtune.hyperparameters.values import format_size

_THRESHOLDS = np.array([0, 0.25, 0.5, 0.75, 0.9])
_COMPARED = ["precision", "inference_precision"]
_COMPARED += ["num_gpus", "gpu_memory", "num_gpus_per_env_runner"]
_Tables = Iterator[tuple[str, Grid]]


def tables(results: Results) -> dict[str, Grid]:
    """The tables that concern this sweep, by their titles."""
    makers = TABLES if results.configs["score"].notna().any() else [_on_matched_seeds]
    return {title: table for make in makers for title, table in make(results) if table[1]}


def _leaders(results: Results) -> pd.DataFrame:
    """The best configs, and the best of each algorithm. The index is their rank less one."""
    configs = results.configs[results.configs["score"].notna()]
    return configs[(configs.index < LEADERS) | ~configs["algorithm"].duplicated()]


def _schedule(results: Results) -> _Tables:
    if not (stretches := winners_schedule(results)):
        return
    columns = {
        "generation": [cell(each.generation) for each in stretches],
        "from step": [f"{each.from_step:,.0f}" for each in stretches],
        "trained as config": [each.member for each in stretches],
    }
    columns |= {n: [cell(each.values[n]) for each in stretches] for n in stretches[0].values}
    yield "The winner's schedule and ancestry", grid(columns)


def _ranks_and_settings(
    results: Results, configs: pd.DataFrame, most: int | None = None
) -> dict[str, list[str]]:
    settings = [settings_in_words(results.spec, each, most) for each in configs.to_dict("records")]
    return {"rank": [str(index + 1) for index in configs.index], "settings": settings}


def _each_algorithm(results: Results) -> _Tables:
    if not results.spec.algorithms[1:]:
        return
    best = results.configs[results.configs["score"].notna()].drop_duplicates("algorithm")
    counts = results.configs["algorithm"].value_counts()
    tried = {"configs tried": [cell(int(counts[each])) for each in best["algorithm"]]}
    yield "The best config of each algorithm", grid(_ranks_and_settings(results, best) | tried)


def _each_env(results: Results) -> _Tables:
    spec, objective = results.spec, objective_of(results.spec)
    if not spec.envs[1:]:
        return
    columns = {"env": [cell(env) for env in spec.envs]}
    if not is_averaged_by_env(spec, objective):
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
    yield f"Each env: {objective.label} (95% interval)", grid(columns)


def _improvements(results: Results) -> _Tables:
    leaders = _leaders(results)
    best, others = leaders.iloc[0], leaders[1:][leaders["status"][1:] == "finished"]
    if not results.spec.envs[1:] or best["status"] != "finished" or not len(others):
        return
    pairs = [samples_to_compare(results, [best["config_id"], each]) for each in others["config_id"]]
    columns = _ranks_and_settings(results, others, 4) | {
        "probability": numbers(round(probability_of_improvement(*each), 2) for each in pairs),
        "95% interval": ranges(*np.round([improvement_interval(*each) for each in pairs], 2).T),
    }
    yield "The probability that rank 1 improves on each", grid(columns)


def _profiles(results: Results) -> _Tables:
    if not results.spec.envs[1:]:
        return
    thresholds, profiles = performance_profiles(results, _THRESHOLDS)
    ranks = list(results.configs["config_id"])
    columns = {"rank": [str(ranks.index(each) + 1) for each in profiles]}
    for at, threshold in enumerate(numbers(thresholds)):
        columns[f"above {threshold}"] = [f"{shares[at]:.0%}" for shares in profiles.values()]
    yield "Performance profile: the share of runs", grid(columns)


def _on_matched_seeds(results: Results) -> _Tables:
    """A table of matched runs for each precision or GPU share parameter that the sweep searches."""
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
            yield f"{name} on matched seeds", grid(columns)


TABLES = [front_table, _schedule, _each_algorithm, _each_env, _improvements, _profiles]
TABLES += [games_table, parameter_table, _on_matched_seeds]
