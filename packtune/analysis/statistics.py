"""Statistics over the seeds of a config.

scipy takes a second to import, so each function imports it only once it has work for it.
"""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS_FOR_INTERVAL = 3
RESAMPLES = 2000
# The most resampled values that are held at once.
_BATCH_VALUES = 2**22


def iqm(values: ArrayLike) -> np.ndarray:
    """The interquartile mean along the last axis: of n values, n // 4 are cut from each end.

    scipy's `trim_mean` is avoided because its order of summation depends on the processor. This
    value is reported to Optuna, and a seeded search must be the same everywhere.
    """
    ordered = np.sort(np.asarray(values, dtype=float), axis=-1)
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(axis=-1))


def intervals(
    samples: Sequence[np.ndarray], statistic: Callable[[np.ndarray], np.ndarray] = iqm
) -> np.ndarray:
    """The 95% percentile-bootstrap interval of each sample's statistic, as [samples, 2].

    NaN for a sample with too few values. The resamples are seeded by a sample's size alone, so a
    report gives the same intervals each time.
    """
    bounds, sizes = np.full((len(samples), 2), np.nan), np.array([len(each) for each in samples])
    for size in np.unique(sizes[sizes >= MIN_SEEDS_FOR_INTERVAL]).tolist():
        rows, at_once = np.flatnonzero(sizes == size), max(_BATCH_VALUES // (RESAMPLES * size), 1)
        for batch in np.split(rows, range(at_once, len(rows), at_once)):
            bounds[batch] = _bootstrap(np.sort([samples[row] for row in batch]), statistic)
    return bounds


def _bootstrap(ordered: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    from scipy import stats

    size = ordered.shape[1]
    with warnings.catch_warnings(action="ignore"):  # A sample of NaN has no interval.
        result = stats.bootstrap(
            [ordered],
            lambda resampled, axis: statistic(resampled),
            n_resamples=RESAMPLES,
            batch=max(_BATCH_VALUES // size, 1),
            axis=-1,
            method="percentile",
            rng=np.random.default_rng(size),
        )
    # Rounding can put the mean of equal values just outside their range, so clip to it.
    return np.transpose(result.confidence_interval).clip(ordered[:, :1], ordered[:, -1:])


def probability_above(first: np.ndarray, second: np.ndarray) -> float:
    """P(x > y) for x from `first` and y from `second`, a tie counting half."""
    pairs = len(first) * len(second)
    if not pairs:
        return np.nan
    from scipy import stats

    return float(stats.mannwhitneyu(first, second, method="asymptotic").statistic / pairs)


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
