"""The `configs` frame: each config's seeds in one row, best first."""

import numpy as np
import pandas as pd

from packtune.analysis.frames import RUN_COLUMNS, target_of
from packtune.analysis.statistics import interval, iqm
from packtune.search_spaces.parameters import ENV_PREFIX, PARAMETERS, RLLIB_PREFIX
from packtune.search_spaces.spec import Spec

BROKEN = ("diverged", "failed")
_COLUMNS = [
    *("config_id", "score", "ci_low", "ci_high", "seeds", "broken", "status", "engine"),
    *("steps", "reached", "steps_to_target", "seconds_to_target", "auc"),
]


def parameter_columns(runs: pd.DataFrame) -> list[str]:
    return [
        name
        for name in runs.columns
        if name not in RUN_COLUMNS
        and (name in PARAMETERS or name.startswith((ENV_PREFIX, RLLIB_PREFIX)))
    ]


def counted(runs: pd.DataFrame, column: str, floor: float) -> np.ndarray:
    """A measure as it counts for a config: a run that broke, or has none, gets `floor`."""
    values = runs[column].to_numpy(float)
    return np.where(runs["status"].isin(BROKEN).to_numpy() | ~np.isfinite(values), floor, values)


def rank(spec: Spec, runs: pd.DataFrame, floor: float) -> pd.DataFrame:
    """`floor` is the lowest score that the sweep saw at any time."""
    runs = runs[runs["rerun"] == 0].reset_index(drop=True)
    status = runs["status"].to_numpy(object)
    broken = np.isin(status, BROKEN)
    scored = ~broken & runs["score"].notna().to_numpy()
    scores, areas = counted(runs, "score", floor), counted(runs, "auc", floor)
    steps = runs["steps"].to_numpy(float)
    to_target = runs[["steps_to_target", "seconds_to_target"]].to_numpy(float)
    reached = ~broken & np.isfinite(to_target[:, 0])
    rows = []
    for config_id, seeds in runs.groupby("config_id").indices.items():
        row = {
            "config_id": config_id,
            "seeds": int((status[seeds] != "skipped").sum()),
            "broken": int(broken[seeds].sum()),
            "status": _status(set(status[seeds])),
        }
        seeds = seeds[(status[seeds] != "skipped") & (steps[seeds] > 0) | broken[seeds]]
        if scored[seeds].any():
            row["score"], row["auc"] = float(iqm(scores[seeds])), float(iqm(areas[seeds]))
            row["ci_low"], row["ci_high"] = interval(scores[seeds])
            row["steps"] = float(steps[seeds].mean())
            row["reached"] = reached[seeds].mean() if target_of(spec) is not None else np.nan
        if reached[seeds].any():
            row["steps_to_target"], row["seconds_to_target"] = iqm(
                to_target[seeds][reached[seeds]].T
            )
        rows.append(row)
    first = runs.drop_duplicates("config_id").set_index("config_id")
    configs = pd.DataFrame(rows, columns=_COLUMNS).drop(columns="engine")
    configs = configs.join(first[["engine", "simulated", *parameter_columns(runs)]], on="config_id")
    return _ordered(spec, configs)


def _status(of_runs: set[str]) -> str:
    order = ("running", "pruned", "finished", "diverged", "failed", "skipped")
    return next(status for status in order if status in of_runs)


def _ordered(spec: Spec, configs: pd.DataFrame) -> pd.DataFrame:
    """Runs that stop at a reward all end just above it, so there the score says nothing."""
    keys = {"unscored": configs["score"].isna()}
    if spec.stop.reward is not None:
        keys |= {"missed": -configs["reached"], "steps": configs["steps_to_target"]}
    keys |= {"score": -configs["score"], "broken": configs["broken"], "id": configs["config_id"]}
    order = pd.DataFrame(keys).sort_values(list(keys)).index
    return configs.loc[order].reset_index(drop=True)
