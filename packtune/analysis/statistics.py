"""Statistics over the seeds of a config.

scipy takes a second to import, so each function imports it only once it has work for it.
"""

import warnings
from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS_FOR_INTERVAL = 3
RESAMPLES = 2000
# The most resampled values that are held at once.
_BATCH_VALUES = 2**22
Statistic = Callable[[np.ndarray], np.ndarray]
Strata = Sequence[np.ndarray]
"""A config's values, with an array of seeds for each env."""


def iqm(values: ArrayLike) -> np.ndarray:
    """The interquartile mean along the last axis: of n values, n // 4 are cut from each end.

    scipy's `trim_mean` is avoided because its order of summation depends on the processor. This
    value is reported to Optuna, and a seeded search must be the same everywhere.
    """
    ordered = np.sort(np.asarray(values, dtype=float), axis=-1)
    count = ordered.shape[-1]
    return np.asarray(ordered[..., count // 4 : count - count // 4].mean(axis=-1))


def intervals(samples: Sequence[np.ndarray], statistic: Statistic = iqm) -> np.ndarray:
    """The 95% percentile-bootstrap interval of each sample's statistic, as [samples, 2].

    NaN for a sample with too few values. The resamples are seeded by a sample's size alone, so a
    report gives the same intervals each time.
    """
    return stratified_intervals([[each] for each in samples], statistic)


def stratified_intervals(samples: Sequence[Strata], statistic: Statistic = iqm) -> np.ndarray:
    """As `intervals`, but each stratum is resampled by itself (Agarwal et al. 2021)."""
    bounds, alike = np.full((len(samples), 2), np.nan), defaultdict(list)
    for row, strata in enumerate(samples):
        if min(sizes := tuple(map(len, strata))) >= MIN_SEEDS_FOR_INTERVAL:
            alike[sizes].append(row)
    for sizes, rows in alike.items():
        at_once = max(_BATCH_VALUES // (RESAMPLES * sum(sizes)), 1)
        for batch in np.split(np.array(rows), range(at_once, len(rows), at_once)):
            ordered = [np.sort([samples[row][at] for row in batch]) for at in range(len(sizes))]
            ends = _bootstrap(ordered, lambda *each: statistic(np.concatenate(each, axis=-1)))
            # Rounding can put the mean of equal values just outside their range, so clip to it.
            joined = np.concatenate(ordered, axis=1)
            bounds[batch] = ends.clip(joined.min(1, keepdims=True), joined.max(1, keepdims=True))
    return bounds


def _bootstrap(strata: Strata, statistic: Callable[..., np.ndarray]) -> np.ndarray:
    """Each stratum is [..., values], and is one argument of the statistic. Returns [..., 2]."""
    from scipy import stats

    size = sum(each.shape[-1] for each in strata)
    with warnings.catch_warnings(action="ignore"):  # A sample of NaN has no interval.
        result = stats.bootstrap(
            strata,
            lambda *resampled, axis: statistic(*resampled),
            n_resamples=RESAMPLES,
            batch=max(_BATCH_VALUES // size, 1),
            axis=-1,
            method="percentile",
            rng=np.random.default_rng(size),
        )
    return np.transpose(result.confidence_interval)


def _mean_probability_above(*strata: np.ndarray) -> np.ndarray:
    """The first half of the arguments against the second."""
    from scipy import stats

    pairs = zip(strata[: len(strata) // 2], strata[len(strata) // 2 :], strict=True)
    shares = [
        stats.mannwhitneyu(x, y, method="asymptotic", axis=-1).statistic
        / (x.shape[-1] * y.shape[-1])
        for x, y in pairs
    ]
    return np.mean(shares, axis=0)


def probability_above(first: np.ndarray, second: np.ndarray) -> float:
    """P(x > y) for x from `first` and y from `second`, a tie counting half."""
    return probability_of_improvement([np.asarray(first)], [np.asarray(second)])


def probability_of_improvement(first: Strata, second: Strata) -> float:
    """The mean of `probability_above` over the strata."""
    if not all(map(len, (*first, *second))):
        return np.nan
    return float(_mean_probability_above(*first, *second))


def improvement_interval(first: Strata, second: Strata) -> np.ndarray:
    """Its 95% interval, with the two sides and all strata resampled independently."""
    if min(map(len, (*first, *second))) < MIN_SEEDS_FOR_INTERVAL:
        return np.full(2, np.nan)
    return _bootstrap([*first, *second], _mean_probability_above)


def performance_profile(strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the share of runs above it, with the strata weighted equally."""
    return np.mean([(each[:, None] > thresholds).mean(axis=0) for each in strata], axis=0)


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
