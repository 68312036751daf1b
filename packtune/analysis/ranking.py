"""Ranks configs: builds the `configs` frame, with each config's seeds summarised in one row."""

import numpy as np
import pandas as pd

from packtune.algorithms.parameter import ENV_PREFIX, RLLIB_PREFIX
from packtune.analysis.measures import BROKEN, with_broken_as_lowest
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.statistics import intervals, iqm
from packtune.search_spaces.spec import Spec

_COLUMNS = [
    *("config_id", "score", "ci_low", "ci_high", "seeds", "broken", "status", "steps", "reached"),
    *(
        "steps_to_target",
        "seconds_to_target",
        "auc",
        "objective",
        "objective_low",
        "objective_high",
    ),
    "pruned_at",
]
_CONFIRMED = ["score", "ci_low", "ci_high", "seeds", "reached", "steps_to_target"]
_STATUS_ORDER = ("running", "pruned", "finished", "diverged", "failed", "skipped")


def parameter_columns(spec: Spec, runs: pd.DataFrame) -> list[str]:
    declared, prefixes = spec.params_class.declared, (ENV_PREFIX, RLLIB_PREFIX)
    return [name for name in runs.columns if name in declared or name.startswith(prefixes)]


def rank(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    """Build the `configs` frame from the `runs` frame, best config first.

    Finalists come first, ordered by their results on held-out seeds. The rest keep the order that
    the search's seeds gave them.
    """
    runs = runs[runs["rerun"] == 0]
    configs = _summarise(spec, runs[~runs["held_out"]])
    configs["search_rank"] = configs.index + 1
    confirming = runs["held_out"] & runs["config_id"].isin(
        configs["config_id"][: spec.checks.finalists]
    )
    confirmed = _summarise(spec, runs[confirming & (runs["status"] != "running")])
    added = confirmed.set_index("config_id")[_CONFIRMED].add_prefix("confirmed_")
    first = runs.drop_duplicates("config_id").set_index("config_id")
    described = first[["engine", "simulated", *parameter_columns(spec, runs)]]
    configs = configs.join(added, on="config_id").join(described, on="config_id")
    order = dict.fromkeys([*confirmed["config_id"], *configs["config_id"]])
    configs = configs.set_index("config_id").loc[list(order)].reset_index()
    # Ties are judged on one set of seeds: the held-out ones, if they give two intervals to compare.
    judged = confirmed if confirmed["objective_low"].count() > 1 else configs
    close = judged["objective_high"] >= judged["objective_low"][:1].max()
    tied = judged["config_id"][close & (judged["status"] != "pruned")][1:]
    return configs.assign(tied_with_best=configs["config_id"].isin(tied))


def _summarise(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    status, steps = runs["status"].to_numpy(object), runs["compared_steps"].to_numpy(float)
    broken, attempted = np.isin(status, BROKEN), status != "skipped"
    scored = ~broken & runs["compared_score"].notna().to_numpy()
    scores, areas = (
        with_broken_as_lowest(runs, "compared_score"),
        with_broken_as_lowest(runs, "auc"),
    )
    objective = objective_of(spec)
    utilities = objective.utilities(spec, runs)
    to_target = runs[["steps_to_target", "seconds_to_target"]].to_numpy(float)
    rungs = runs["pruned_at"].to_numpy(float)
    reached = ~broken & np.isfinite(to_target[:, 0])
    rows, samples = [], []
    for config_id, seeds in runs.groupby("config_id").indices.items():
        row = {
            "config_id": config_id,
            "seeds": int(attempted[seeds].sum()),
            "broken": int(broken[seeds].sum()),
            "status": min(status[seeds], key=_STATUS_ORDER.index),
            "pruned_at": np.fmax.reduce(rungs[seeds]),
        }
        seeds = seeds[(steps[seeds] > 0) | broken[seeds]]
        samples.append(seeds if scored[seeds].any() else seeds[:0])
        if scored[seeds].any():
            row["score"], row["auc"] = iqm([scores[seeds], areas[seeds]])
            row["objective"] = objective.aggregate(utilities[seeds])
            row["steps"] = steps[seeds].mean()
            row["reached"] = np.nan if spec.target is None else reached[seeds].mean()
        if reached[seeds].any():
            row["steps_to_target"], row["seconds_to_target"] = iqm(
                to_target[seeds][reached[seeds]].T
            )
        rows.append(row)
    whole = {"config_id": str, "status": str, "seeds": int, "broken": int}
    configs = pd.DataFrame(rows, columns=_COLUMNS).astype(dict.fromkeys(_COLUMNS, float) | whole)
    configs[["ci_low", "ci_high"]] = intervals([scores[seeds] for seeds in samples])
    configs[["objective_low", "objective_high"]] = intervals(
        [utilities[seeds] for seeds in samples], objective.aggregate
    )
    return _best_first(objective, configs)


def _best_first(objective: Objective, configs: pd.DataFrame) -> pd.DataFrame:
    """Sort configs by rank. A pruned one saw fewer steps, so it follows all that went further."""
    keys = {"unscored": configs["score"].isna(), "rung": -configs["pruned_at"].fillna(np.inf)}
    keys |= objective.leading_sort_keys(configs)
    keys |= {
        "utility": -configs["objective"],
        "broken": configs["broken"],
        "id": configs["config_id"],
    }
    order = pd.DataFrame(keys).sort_values(list(keys)).index
    return configs.loc[order].reset_index(drop=True)
