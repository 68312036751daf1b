"""Which runs count as samples of their config: no copy of another, and no unfinished repeat."""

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


def counted_runs(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    """Keep only one run of each config and env if the trainer ignores its seed.

    Where a search gives a finished config a further seed, that counts only once it has ended.
    """
    if spec.search.pools_results:
        own = runs[(runs["rerun"] == 0) & ~runs["held_out"]]
        is_open = own["status"].isin(["running", "paused"])
        in_open_seed = is_open.groupby([own["config_id"], own["seed"]]).transform("any")
        has_result = own["config_id"].isin(own["config_id"][~in_open_seed])
        runs = runs.drop(own.index[in_open_seed & has_result])
    if not ignores_seeds(spec, runs):
        return runs
    ended = _ended(runs)
    return runs.drop(ended.index[ended.duplicated(["config_id", "env", "held_out"])])
