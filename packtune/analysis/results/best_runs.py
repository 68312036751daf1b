"""Orders a sweep's runs by how much their policies are wanted."""

import pandas as pd

from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.results.sweep import Sweep


def runs_best_first(sweep: Sweep, config_id: str | None = None) -> pd.DataFrame:
    """The original runs, or one config's. Within a config and an env, the best seed comes first."""
    spec, runs = sweep._spec, sweep._frames.ranked
    runs = runs[(runs["rerun"] == 0) & ((runs["config_id"] == config_id) | (config_id is None))]
    keys = {
        "broken": runs["error"].notna(),
        "budget": -runs["extended_to"].fillna(0),
        "utility": -objective_of(spec).utilities(spec, runs),
        "score": -runs["score"],
    }
    return runs.loc[pd.DataFrame(keys).sort_values(list(keys)).index]
