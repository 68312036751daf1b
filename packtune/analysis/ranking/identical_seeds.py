"""Detects a user's trainer that ignores its seed, so that its runs do not count as samples."""

import pandas as pd

from packtune.search_spaces.schema.spec import Spec


def _ended(runs: pd.DataFrame) -> pd.DataFrame:
    return runs[runs["status"].isin(["finished", "pruned"]) & (runs["rerun"] == 0)]


def ignores_seeds(spec: Spec, runs: pd.DataFrame) -> bool:
    """Whether there are several seeds, and in every config they all gave the same curve."""
    if not spec.trainer_kind.may_ignore_seed or not len(ended := _ended(runs)):
        return False
    rows = ended[["fingerprint", *spec.result_columns]].to_numpy().tolist()
    results = pd.Series(map(repr, rows), ended.index).groupby([ended["config_id"], ended["env"]])
    return bool(results.size().max() > 1 and results.nunique().max() == 1)


def without_copies(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    """Keep one run of each config and env if the trainer ignores its seed, and else all."""
    if not ignores_seeds(spec, runs):
        return runs
    ended = _ended(runs)
    return runs.drop(ended.index[ended.duplicated(["config_id", "env", "held_out"])])
