"""How much each searched parameter matters, and whether the sweep is large enough to tell."""

import math

import numpy as np
import pandas as pd

from packtune.analysis.results.comparisons import row_labels, trained_runs
from packtune.analysis.results.effects import effects
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import Share, variance_explained

# A share whose interval runs from 0 to more than this could be nothing or a great deal.
_LARGE = 0.3
_BLIND_METHODS = ("grid", "random")


def importance_table(results: Results) -> pd.DataFrame:
    """For each searched parameter, its `importance` with a 95% interval from `low` to `high`.

    A search that follows its results moves the parameters together, so one that is binned alone
    would get the credit of others. There the shares are those of a model of them all.
    """
    if results.spec.search.method in _BLIND_METHODS:
        shares = _binned_shares(results)
    else:
        shares = {name: each.share for name, each in effects(results).of.items()}
    table = pd.DataFrame(shares.values(), list(shares), ["importance", "low", "high"], float)
    table.loc[(table["low"] == 0) & (table["high"] > _LARGE), "importance"] = np.nan
    return table.sort_values("importance", ascending=False)


def _binned_shares(results: Results) -> dict[str, Share]:
    runs = trained_runs(results)
    runs, spec, shares = runs[~runs["held_out"]], results.spec, {}
    if len(runs):
        ranks = runs["objective"].groupby(runs["env"]).rank()
        sampled = [name for name in spec.searched if spec.params[name].sampled]
        draws = row_labels(runs[sampled])
        for name in spec.searched:
            # A lone choice has each of its values in one draw, as a grid has.
            if name in sampled and (sampled[1:] or spec.params[name].form != "choice"):
                shares[name] = _sampled_share(ranks, draws, runs[name], spec.params[name].form)
            else:
                shares[name] = variance_explained(ranks, row_labels(runs[[name]]))
    return shares


def _sampled_share(ranks: pd.Series, draws: np.ndarray, values: pd.Series, form: str) -> Share:
    """The importance of a randomly sampled parameter, measured on each draw's mean rank.

    The runs of one draw agree on every sampled value, so they are one observation: counted singly,
    they would lend each parameter the effect of the others.
    """
    means, values = ranks.groupby(draws).mean(), values.groupby(draws).first()
    bins = max(2, min(8, math.isqrt(len(means))))
    if form != "choice" and values.nunique() > bins:
        values = pd.qcut(values.astype(float), bins, labels=False, duplicates="drop")
    own = variance_explained(means, row_labels(values.to_frame()))
    if len(ranks) == len(means):
        return own
    return Share(*np.multiply(variance_explained(ranks, draws), own))
