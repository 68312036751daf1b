"""Statistics over the seeds of a config."""

from functools import cache

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS_FOR_INTERVAL = 3
RESAMPLES = 2000


def iqm(values: ArrayLike) -> np.ndarray:
    """The interquartile mean along the last axis: of n values, n // 4 are cut from each end."""
    ordered = np.sort(np.asarray(values, dtype=float), axis=-1)
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(axis=-1))


@cache
def _resampled_weights(count: int) -> np.ndarray:
    """[RESAMPLES, count]: the weight of each sorted value in the IQM of each resample."""
    picks = np.sort(np.random.default_rng(count).integers(count, size=(RESAMPLES, count)))
    kept = picks[:, count // 4 : count - count // 4]
    weights = np.zeros((RESAMPLES, count))
    np.add.at(weights, (np.arange(RESAMPLES)[:, None], kept), 1 / kept.shape[1])
    return weights


def interval(values: ArrayLike) -> tuple[float, float]:
    """The 95% percentile-bootstrap interval of the IQM; NaN with too few values.

    The resamples are fixed, so a report gives the same interval each time.
    """
    ordered = np.sort(np.asarray(values, dtype=float))
    if len(ordered) < MIN_SEEDS_FOR_INTERVAL:
        return np.nan, np.nan
    means = np.sort(_resampled_weights(len(ordered)) @ ordered).clip(ordered[0], ordered[-1])
    tail = RESAMPLES // 40
    return float(means[tail]), float(means[-1 - tail])


def probability_above(first: ArrayLike, second: ArrayLike) -> float:
    """P(x > y) for x from `first` and y from `second`, a tie counting half."""
    signs = np.sign(np.subtract.outer(np.asarray(first, float), np.asarray(second, float)))
    return float((signs.mean() + 1) / 2) if signs.size else np.nan


def variance_explained(values: ArrayLike, groups: ArrayLike) -> float:
    """Epsilon squared: the share of the variance that lies between groups, less what chance gives.

    (SS_between - (k - 1) MS_within) / SS_total for k groups, at least 0. NaN where no group has
    two members, as chance then cannot be told from effect.
    """
    values, (_, groups) = np.asarray(values, float), np.unique(groups, return_inverse=True)
    counts = np.bincount(groups)
    if len(values) <= len(counts):
        return np.nan
    total = ((values - values.mean()) ** 2).sum()
    within = ((values - (np.bincount(groups, values) / counts)[groups]) ** 2).sum()
    chance = (len(counts) - 1) * within / (len(values) - len(counts))
    return float(max((total - within - chance) / total, 0)) if total else 0.0
