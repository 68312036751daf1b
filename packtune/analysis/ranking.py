"""Ranks configs: builds the `configs` frame, with each config's runs summarised in one row."""

from typing import Any

import numpy as np
import pandas as pd

from packtune.algorithms.parameter import PASSED_PREFIXES
from packtune.algorithms.registry import params_class
from packtune.analysis.measures import BROKEN
from packtune.analysis.objectives.base import Objective
from packtune.analysis.objectives.registry import OBJECTIVES, objective_of
from packtune.analysis.statistics import iqm, stratified_intervals
from packtune.analysis.utilities import run_utilities
from packtune.search_spaces.spec import Spec

ENVS_PREFIX = "envs."
_COLUMNS = [
    *("config_id", "score", "ci_low", "ci_high", "seeds", "broken", "status", "steps", "reached"),
    *("steps_to_target", "seconds_to_target", "auc"),
    *("objective", "objective_low", "objective_high", "pruned_at", "paused_at", "extended_to"),
]
_CONFIRMED = [
    *("score", "ci_low", "ci_high", "seeds", "broken", "reached", "steps_to_target"),
    *("objective", "objective_low", "objective_high"),
]
_STATUS_ORDER = ("running", "paused", "pruned", "finished", "diverged", "failed", "skipped")
_BUDGETS = ["pruned_at", "paused_at", "extended_to"]


def parameter_columns(spec: Spec, runs: pd.DataFrame) -> list[str]:
    known = {name for each in spec.algorithms for name in params_class(each).declared}
    known |= {"algorithm", *(spec.params if spec.has_own_trainer else spec.searched)}
    return [name for name in runs.columns if name in known or name.startswith(PASSED_PREFIXES)]


def rank(spec: Spec, runs: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    """Build the `configs` frame from the `runs` frame, best config first.

    Finalists come first, ordered by their results on held-out seeds. The rest keep the order that
    the search's seeds gave them. `reference` is as in `run_utilities`.
    """
    runs = runs[runs["rerun"] == 0]
    configs = _summarise(spec, runs[~runs["held_out"]], reference)
    configs["search_rank"] = configs.index + 1
    finalists = configs[: spec.checks.finalists].set_index("config_id")["extended_to"].fillna(0)
    # Held-out runs count only with their config's own budget.
    confirming = runs["config_id"].map(finalists) == runs["extended_to"].fillna(0)
    confirming &= runs["held_out"] & (runs["status"] != "running")
    confirmed = _summarise(spec, runs[confirming], reference)
    added = confirmed.set_index("config_id")[[*_CONFIRMED, *spec.result_columns]]
    first = runs.drop_duplicates("config_id").set_index("config_id")
    described = first[["engine", "simulated", *parameter_columns(spec, runs)]]
    configs = configs.join(added.add_prefix("confirmed_"), on="config_id")
    configs = configs.join(described, on="config_id")
    order = dict.fromkeys([*confirmed["config_id"], *configs["config_id"]])
    configs = configs.set_index("config_id").loc[list(order)].reset_index()
    configs = configs.sort_values("extended_to", ascending=False, kind="stable", ignore_index=True)
    # Ties are judged on one set of seeds: the held-out ones, if they give two intervals to compare.
    judged = confirmed if confirmed["objective_low"].count() > 1 else configs
    close = judged["objective_high"] >= judged["objective_low"][:1].max()
    budgets = judged[_BUDGETS].fillna(0)
    is_alike = (budgets == budgets[:1].max()).all(axis=1) & (judged["status"] != "pruned")
    tied = judged["config_id"][1:][(close & is_alike)[1:]]
    return configs.assign(tied_with_best=configs["config_id"].isin(tied))


class _Summariser:
    """Holds the columns of some runs as arrays, and turns a config's rows into one."""

    def __init__(self, spec: Spec, runs: pd.DataFrame, reference: pd.DataFrame) -> None:
        self._spec, self.objective = spec, objective_of(spec)
        self._status, self._seeds = runs["status"].to_numpy(object), runs["seed"].to_numpy()
        self._steps, self._broken = (
            runs["compared_steps"].to_numpy(float),
            np.isin(self._status, BROKEN),
        )
        self.scores, self._areas, self.utilities = (
            run_utilities(spec, runs, each, reference)
            for each in (OBJECTIVES["score"], OBJECTIVES["auc"], self.objective)
        )
        self._values = self.objective.values(spec, runs)
        has_result = runs["compared_score"].notna().to_numpy() | np.isfinite(self._values)
        self._has_result = ~self._broken & has_result
        self._to_target = runs[["steps_to_target", "seconds_to_target"]].to_numpy(float)
        self._reached = ~self._broken & np.isfinite(self._to_target[:, 0])
        self._budgets = runs[_BUDGETS].to_numpy(float)
        self._results = {name: runs[name].to_numpy(float) for name in spec.result_columns}
        self._on_env = {env: (runs["env"] == env).to_numpy() for env in spec.envs}
        self.env_columns = [ENVS_PREFIX + env for env in spec.envs] if spec.envs[1:] else []

    def strata(self, runs: np.ndarray) -> list[np.ndarray]:
        """Those of a config's runs that count, by env. None do unless each env has some."""
        runs = runs[(self._steps[runs] > 0) | self._broken[runs]]
        strata = [runs[at[runs]] for at in self._on_env.values()]
        counts = self._has_result[runs].any() and all(map(len, strata))
        return strata if counts else [runs[:0] for _ in strata]

    def row(self, runs: np.ndarray, strata: list[np.ndarray]) -> dict[str, Any]:
        row: dict[str, Any] = {
            "seeds": len(set(self._seeds[runs][self._status[runs] != "skipped"])),
            "broken": int(self._broken[runs].sum()),
            "status": min(self._status[runs], key=_STATUS_ORDER.index),
        }
        row |= dict(zip(_BUDGETS, np.fmax.reduce(self._budgets[runs]), strict=True))
        if not len(runs := np.concatenate(strata)):
            return row
        row["score"], row["auc"] = iqm([self.scores[runs], self._areas[runs]])
        # A run that is under way has not lost by lacking an evaluation.
        is_open = np.isin(self._status[runs], ("running", "paused")) & np.isnan(self._values[runs])
        if not (self._spec.ranks_by_evaluation and is_open.any()):
            row["objective"] = self.objective.aggregate(self.utilities[runs])
        row["steps"], reached = self._steps[runs].mean(), self._reached[runs]
        row["reached"] = np.nan if self._spec.target is None else reached.mean()
        if reached.any():
            row["steps_to_target"], row["seconds_to_target"] = iqm(self._to_target[runs][reached].T)
        row |= {name: self._sound_iqm(values, runs) for name, values in self._results.items()}
        on_each = (self._sound_iqm(self._values, each) for each in strata)
        return row | dict(zip(self.env_columns, on_each, strict=False))

    def _sound_iqm(self, values: np.ndarray, runs: np.ndarray) -> float:
        given = values[runs][~self._broken[runs] & np.isfinite(values[runs])]
        return float(iqm(given)) if len(given) else np.nan


def _summarise(spec: Spec, runs: pd.DataFrame, reference: pd.DataFrame) -> pd.DataFrame:
    summariser, groups = _Summariser(spec, runs, reference), runs.groupby("config_id").indices
    samples = list(map(summariser.strata, groups.values()))
    rows = [
        {"config_id": config_id} | summariser.row(own, strata)
        for (config_id, own), strata in zip(groups.items(), samples, strict=True)
    ]
    columns = [*_COLUMNS, *spec.result_columns, *summariser.env_columns]
    whole = {"config_id": str, "status": str, "seeds": int, "broken": int}
    configs = pd.DataFrame(rows, columns=columns).astype(dict.fromkeys(columns, float) | whole)

    def by_env(values: np.ndarray) -> list[list[np.ndarray]]:
        return [[values[each] for each in strata] for strata in samples]

    configs[["ci_low", "ci_high"]] = stratified_intervals(by_env(summariser.scores))
    configs[["objective_low", "objective_high"]] = stratified_intervals(
        by_env(summariser.utilities), summariser.objective.aggregate
    )
    configs.loc[configs["objective"].isna(), ["objective_low", "objective_high"]] = np.nan
    return _best_first(spec, summariser.objective, configs)


def _best_first(spec: Spec, objective: Objective, configs: pd.DataFrame) -> pd.DataFrame:
    """Sort configs by rank. One that saw fewer steps follows all that went further."""
    stopped_at = configs[["pruned_at", "paused_at"]].min(axis=1)
    keys = {
        "unscored": configs["score"].isna() & configs["objective"].isna(),
        "extended": -configs["extended_to"].fillna(0),
        "stopped": -stopped_at.fillna(np.inf),
    }
    keys |= {} if spec.envs[1:] else objective.leading_sort_keys(configs)
    keys |= {
        "utility": -configs["objective"],
        "until it has one": -objective.sign
        * configs[spec.training_column].where(configs["objective"].isna(), 0),
        "broken": configs["broken"],
        "id": configs["config_id"],
    }
    order = pd.DataFrame(keys).sort_values(list(keys)).index
    return configs.loc[order].reset_index(drop=True)
