"""Finds the runs of a user's own trainer that its seeds did not tell apart."""

import pandas as pd

from packtune.search_spaces.schema.spec import Spec


def _ended(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs["status"].isin(["finished", "pruned"]) & (runs["rerun"] == 0)]


def _results(spec: Spec, runs: pd.DataFrame) -> pd.Series:
    """Equal for runs whose curves of scores and final metrics are equal."""
    rows = runs[["fingerprint", *spec.result_columns]].to_numpy().tolist()
    return pd.Series(map(repr, rows), runs.index, object)


def ignores_seeds(spec: Spec, runs: pd.DataFrame) -> bool:
    """Whether there are several seeds, and in every config they all gave the same curve."""
    if not spec.has_own_trainer or not len(ended := _ended(runs)):
        return False
    results = _results(spec, ended).groupby([ended["config_id"], ended["env"]])
    return bool(results.size().max() > 1 and results.nunique().max() == 1)


def without_copies(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    """Where the trainer ignores its seed, a config's runs are one observation, and one stays."""
    if not ignores_seeds(spec, runs):
        return runs
    ended = _ended(runs)
    return runs.drop(ended.index[ended.duplicated(["config_id", "env", "held_out"])])
