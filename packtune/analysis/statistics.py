"""Statistics over the seeds of a config.

scipy takes a second to import, so each function imports it only once it has work for it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

MIN_SEEDS_FOR_INTERVAL = 3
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


def probability_of_improvement(first: Strata, second: Strata) -> float:
    """P(a seed of `first` beats one of `second`), averaged over envs. A tie counts half."""
    if not all(map(len, (*first, *second))):
        return np.nan
    return float(np.mean([_wins(x, y) for x, y in zip(first, second, strict=True)]))


def _wins(first: Any, second: Any) -> float:
    """Mann and Whitney's U, as a fraction of the pairs."""
    x, y = np.asarray(first, float)[:, None], np.asarray(second, float)
    if np.isnan(x).any() or np.isnan(y).any():
        return np.nan
    return float(((x > y).sum() + (x == y).sum() / 2) / (x.size * y.size))


def improvement_interval(
    first: Strata, second: Strata, *, chosen_from: tuple[int, int] = (1, 1)
) -> np.ndarray:
    """The 95% interval of `probability_of_improvement`.

    It is Wilson's, for as many coin flips as have the Mann-Whitney variance. A bootstrap would say
    "1 to 1" whenever three seeds happen to beat three others. Where the first was `chosen_from`
    several on these seeds, the low end holds for all of them at once; for the second, the high end.
    """
    if min(map(len, (*first, *second))) < MIN_SEEDS_FOR_INTERVAL:
        return np.full(2, np.nan)
    from scipy.special import ndtri

    ours, theirs = (np.array(list(map(len, each))) for each in (first, second))
    flips = len(first) ** 2 / ((ours + theirs + 1) / (3 * ours * theirs)).sum()
    share = probability_of_improvement(first, second)
    pull = ndtri(0.025 / np.array(chosen_from)) ** 2 / flips
    reach = np.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return np.asarray((share + pull / 2 + reach * [-1, 1]) / (1 + pull)).clip(0, 1)


def performance_profile(strata: Strata, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the share of runs above it, with the envs weighted equally."""
    return np.mean([(each[:, None] > thresholds).mean(axis=0) for each in strata], axis=0)


class Share(NamedTuple):
    """A share of the variance, with its 95% interval."""

    value: float
    low: float
    high: float


def variance_explained(values: ArrayLike, groups: ArrayLike) -> Share:
    """Epsilon squared: the share of the variance that lies between groups, less what chance gives.

    (SS_between - (k - 1) MS_within) / SS_total for k groups, at least 0. The interval inverts the
    noncentral F distribution. Where there is one group, none with two members or no variance,
    chance cannot be told from effect, and the value is NaN.
    """
    values, (_, groups) = np.asarray(values, float), np.unique(groups, return_inverse=True)
    counts = np.bincount(groups)
    if not 1 < len(counts) < len(values) or not np.ptp(values):
        return Share(np.nan, 0, 1)
    total = ((values - values.mean()) ** 2).sum()
    within = ((values - (np.bincount(groups, values) / counts)[groups]) ** 2).sum()
    freedoms = len(counts) - 1, len(values) - len(counts)
    chance = freedoms[0] * within / freedoms[1]
    value = float(max((total - within - chance) / total, 0))
    if within < 1e-5 * total:
        return Share(value, value, 1)
    ratio = (total - within) / chance
    low, high = (_noncentrality(ratio, freedoms, below) for below in (0.975, 0.025))
    low, high = low / (low + len(values)), high / (high + len(values))
    # Groups that agree better than chance would have them show no more than groups that do not.
    usual = _noncentrality(1, freedoms, 0.025)
    return Share(value, min(low, value), max(high, value, usual / (usual + len(values))))


def _noncentrality(ratio: float, freedoms: tuple[int, int], below: float) -> float:
    """Solve P(noncentral F < `ratio`) = `below` for the noncentrality, which is at least 0."""
    from scipy import optimize, special

    def excess(noncentrality: float) -> float:
        return float(np.nan_to_num(special.ncfdtr(*freedoms, noncentrality, ratio))) - below

    most = 20 * (ratio + 1) * freedoms[0] + 100
    return float(optimize.brentq(excess, 0, most, rtol=1e-4)) if excess(0) > 0 else 0.0
