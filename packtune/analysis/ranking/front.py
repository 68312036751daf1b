"""Finds the front: the configs that no other beats on both of a spec's objectives."""

import numpy as np
import pandas as pd

from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.fitness import config_fitness
from packtune.analysis.ranking.counted_runs import counted_runs
from packtune.search_spaces.schema.spec import Spec

# Means of equal values may differ in their last bits.
_DIGITS = 12


def first_fitness(spec: Spec, configs: pd.DataFrame) -> pd.Series:
    """The values of the first objective from which the front is drawn.

    They are of the search's seeds, which every config has. A finalist's held-out seeds would set
    its unflattered value against the others' flattered ones. Where most configs have one seed, a
    model's prediction stands in, or the front would be of the lucky ones.
    """
    return (
        configs["predicted"].fillna(configs["objective"])
        if spec.search.pools_results
        else configs["objective"]
    )


def second_fitness(
    spec: Spec, objective: Objective, configs: pd.DataFrame, runs: pd.DataFrame
) -> pd.Series:
    """Each config's fitness under a further objective, on the search's seeds among `runs`."""
    runs = counted_runs(spec, runs[(runs["rerun"] == 0) & ~runs["held_out"]])
    runs = runs[(runs["status"] != "skipped") & runs["config_id"].isin(configs["config_id"])]
    found = config_fitness(spec, {name: runs[name].to_numpy() for name in runs}, objective)
    return _rounded(configs["config_id"].map(found).astype(float))


def _rounded(values: pd.Series) -> pd.Series:
    return values.map(lambda value: float(f"{value:.{_DIGITS}g}")).astype(float)


def is_sound(configs: pd.DataFrame) -> pd.Series:
    """Which configs have trained to the end of their budget and have a value, so could be used."""
    is_whole = configs[["pruned_at", "paused_at"]].isna().all(axis=1) & ~configs["ended_early"]
    is_whole &= (configs["status"] == "finished") & ~configs["too_broken"]
    return is_whole & configs["objective"].notna()


def undominated(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """A mask of the points for which no other is as high in both values, and higher in one."""
    # Sorted by the first value, and then by the second, from the highest.
    points, places = np.unique(-np.column_stack([first, second]), axis=0, return_inverse=True)
    best_before = np.minimum.accumulate(np.append(np.inf, points[:-1, 1]))
    return np.asarray(points[:, 1] < best_before)[places.ravel()]


def trade_offs(
    spec: Spec, second: Objective, configs: pd.DataFrame, runs: pd.DataFrame
) -> pd.DataFrame:
    """The sound configs by id, with their fitness as `first` and `second`, and `on_front`."""
    configs = configs[is_sound(configs)]
    values = {"first": _rounded(first_fitness(spec, configs))}
    values["second"] = second_fitness(spec, second, configs, runs)
    facts = configs[["config_id", "seeds", "objective_low", "objective_high"]]
    found = facts.assign(**values).dropna(subset=list(values)).set_index("config_id")
    return found.assign(on_front=undominated(found["first"], found["second"]))
