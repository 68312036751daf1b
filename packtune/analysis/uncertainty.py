"""Confidence intervals for configs' values, and tests of which configs may be the best.

A true value is the interquartile mean (IQM) over endless seeds, and higher is better.
docs/reference/results.md names the methods, and benchmarks/interval_coverage.py measures how often
each claim holds. scipy is slow to import, so that waits until there is work for it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL, Strata, iqm

MOST_SEEDS = 100
"""A lead that would take more seeds than this to show is too small to matter."""
UNBOUNDED = -np.inf, np.inf
_RISK, _POWER = 0.05, 0.8
# On normal values the IQM's variance is up to this many times the mean's.
_TRIMMING_COST = 1.2
# The sweep's usual noise counts for a degree of freedom for each other config, up to this many.
_MOST_BORROWED = 8
# How rarely seeds may agree by chance and be believed: in one config, and in any of a sweep's.
_CHANCE_IN_ONE, _CHANCE_IN_ANY = 0.01, 0.1
_RUNS_AT_A_BOUND = 3


def _t(risk: np.ndarray | float, freedom: np.ndarray | float) -> np.ndarray:
    """The value that Student's t exceeds with this probability."""
    from scipy.special import stdtrit

    return np.asarray(-stdtrit(freedom, risk))


def _satterthwaite(variances: np.ndarray, freedoms: np.ndarray) -> np.ndarray:
    """The degrees of freedom of the sum of these variances, along the first axis."""
    total = variances.sum(axis=0)
    shares = np.where(total > 0, variances / np.where(total > 0, total, 1), 1 / len(variances))
    return np.asarray(1 / (shares**2 / freedoms).sum(axis=0))


def variance_of_iqm(strata: Strata) -> tuple[float, float]:
    """Estimate the variance of the IQM of all envs' seeds together, and its degrees of freedom.

    Tukey and McLaughlin's estimate, from the winsorised values, suits any distribution. But of
    few seeds it sees only the middle two or three, so it is held to at least that for normal ones.
    """
    ordered = np.sort(np.concatenate(strata))
    cut, sizes = len(ordered) // 4, np.array(list(map(len, strata)))
    # Shifted, so that equal values have no variance at all.
    plain, winsorised = (
        sizes * np.array([(each.clip(*ends) - each.clip(*ends)[0]).var(ddof=1) for each in strata])
        for ends in ((-np.inf, np.inf), (ordered[cut], ordered[-1 - cut]))
    )
    parts = max(
        plain * (_TRIMMING_COST if cut else 1) / len(ordered) ** 2,
        winsorised / (len(ordered) - 2 * cut) ** 2,
        key=np.sum,
    )
    return float(parts.sum()), float(_satterthwaite(parts, sizes - 1))


def variance_of_mean_iqm(strata: Strata) -> tuple[float, float]:
    """Estimate the variance of the mean of each env's own IQM, and its degrees of freedom."""
    variances, freedoms = np.array([variance_of_iqm([each]) for each in strata]).T
    return float(variances.sum() / len(strata) ** 2), float(_satterthwaite(variances, freedoms))


@dataclass(frozen=True)
class Estimates:
    """Each config's estimated value and its noise over seeds, as arrays with a row per config.

    `own_noise` is the variance of a value times its seeds, with `own_freedoms` degrees of freedom,
    or NaN for too few seeds. `usual_noise` is its mean over the `others` that have one.
    `bounds` are the floor and the ceiling of a run's value, or infinite where none shows.
    """

    values: np.ndarray
    seeds: np.ndarray
    own_noise: np.ndarray
    own_freedoms: np.ndarray
    usual_noise: np.ndarray
    others: np.ndarray
    bounds: tuple[float, float] = UNBOUNDED

    @staticmethod
    def of(
        samples: Sequence[Strata],
        value: Callable[[Strata], float] = lambda strata: float(iqm(np.concatenate(strata))),
        variance: Callable[[Strata], tuple[float, float]] = variance_of_iqm,
        known: tuple[float, float] = UNBOUNDED,
    ) -> "Estimates":
        """`known` are the bounds that the values have by their nature, as a share has 0 and 1."""
        seeds, found = np.array([min(map(len, each)) for each in samples], int), []
        for strata, count in zip(samples, seeds, strict=True):
            noise = variance(strata) if count >= MIN_SEEDS_FOR_INTERVAL else (np.nan, np.nan)
            found.append([value(strata) if count else np.nan, *noise])
        values, variances, freedoms = np.array(found, float).reshape(-1, 3).T
        everything = np.concatenate([[], *(each for strata in samples for each in strata)])
        bounds = _bounds(everything[np.isfinite(everything)], known)
        own, others = variances * seeds, max(np.isfinite(variances).sum() - 1, 0)
        usual = (np.nansum(own) - own) / max(others, 1)
        return Estimates(values, seeds, own, freedoms, usual, np.full(len(own), others), bounds)

    @property
    def has_noise(self) -> bool:
        """Whether any config has enough seeds to estimate the noise, which intervals need."""
        return not np.isnan(self.own_noise).all()

    @property
    def _borrowed(self) -> np.ndarray:
        return np.minimum(self.others, _MOST_BORROWED)

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        return {name: each for name, each in vars(self).items() if name != "bounds"}

    def __getitem__(self, rows: np.ndarray) -> "Estimates":
        columns = {name: each[rows] for name, each in self._columns.items()}
        return Estimates(**columns, bounds=self.bounds)

    def replaced(self, where: np.ndarray, others: "Estimates") -> "Estimates":
        columns = {n: np.where(where, vars(others)[n], each) for n, each in self._columns.items()}
        return Estimates(**columns, bounds=self.bounds)

    def intervals(self, chosen_from: np.ndarray | int = 1) -> np.ndarray:
        """The 95% interval of each value, as [configs, 2].

        The best of several is partly lucky. So for one that was `chosen_from` that many, the low
        end is one that holds for all of them at once (Bonferroni).
        """
        if not self.has_noise:
            return np.full((len(self.values), 2), np.nan)
        variances, freedoms = self.variances()
        reach = [-_t(_RISK / 2 / chosen_from, freedoms), _t(_RISK / 2, freedoms)]
        return (self.values + np.array(reach) * np.sqrt(variances)).T.clip(*self.bounds)

    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        """The variance of each value, and its degrees of freedom."""
        # A config that is noisier than the others learns less from them.
        own, usual = self.own_noise, self.usual_noise
        likeness = np.divide(usual, own, out=np.ones_like(own), where=own > usual)
        freedoms = self.own_freedoms + self._borrowed * likeness
        return self._noise(self.own_freedoms) / np.maximum(self.seeds, 1), freedoms

    def contenders(self) -> np.ndarray:
        """Which configs may be the best: all but those that the highest clearly beats.

        This is subset selection (Gupta 1956) with Welch's test for each pair. The true best could
        fall to any of the others, so each test gets an equal share of the risk.
        """
        if len(self.values) < 2 or not self.has_noise:
            return np.ones(len(self.values), bool)
        leads, variances, freedoms = self._against_highest()
        return ~(leads > _t(_RISK / (len(leads) - 1), freedoms) * np.sqrt(variances))

    def seeds_to_settle(self) -> int | None:
        """Estimate how many seeds of each config would make the leader a clear winner.

        That assumes that leads and noise stay as they are. None if `MOST_SEEDS` would not do.
        """
        top = np.argmax(self.values)
        rivals = self.contenders() & (np.arange(len(self.values)) != top)
        for seeds in range(self.seeds[top] + 1, MOST_SEEDS + 1):
            leads, variances, freedoms = (each[rivals] for each in self._against_highest(seeds))
            needed = _t(_RISK / (len(self.values) - 1), freedoms) + _t(1 - _POWER, freedoms)
            if (leads > needed * np.sqrt(variances)).all():
                return seeds
        return None

    def _against_highest(self, seeds: int = 0) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The leader's lead over each config, that lead's variance, and its degrees of freedom.

        They are as if each config had at least `seeds`. One with too few to show its own noise is
        taken to have that of the others.
        """
        is_known, then = np.isfinite(self.own_noise), np.maximum(self.seeds, seeds)
        own_freedoms = self.own_freedoms + then - self.seeds
        noise, freedoms = self._noise(own_freedoms), own_freedoms + self._borrowed
        variances = np.where(is_known, noise, noise[is_known].mean()) / then
        freedoms = np.where(is_known, freedoms, freedoms[is_known].min())
        top = np.full(len(self.values), np.argmax(self.values))
        variances, freedoms = (np.stack([each[top], each]) for each in (variances, freedoms))
        leads = self.values[top] - self.values
        return leads, variances.sum(axis=0), _satterthwaite(variances, freedoms)

    def _noise(self, own_freedoms: np.ndarray) -> np.ndarray:
        """Each config's noise, drawn up towards the others', as a few seeds may agree by chance.

        This is a moderated variance (Smyth 2004) with a fixed weight, which is never drawn down. A
        wild config must not blur a steady one, so the pull ends at an upper confidence limit of
        the own noise. Seeds that agree exactly, as at a ceiling, set no such limit.
        """
        from scipy.special import chdtri

        own, borrowed = self.own_noise, self._borrowed
        chance = np.minimum(_CHANCE_IN_ONE, _CHANCE_IN_ANY / (self.others + 1))
        most = own * own_freedoms / chdtri(own_freedoms, 1 - chance)
        usual = self.usual_noise.clip(own, np.where(own > 0, most, np.inf))
        return np.asarray((own_freedoms * own + borrowed * usual) / (own_freedoms + borrowed))


class Difference(NamedTuple):
    """One config's value less another's, with its 95% interval."""

    value: float
    low: float
    high: float


def difference(
    first: Estimates, second: Estimates, chosen_from: tuple[int, int] = (1, 1)
) -> Difference:
    """The leading row of `first` less that of `second`, with Welch's interval.

    A config that was `chosen_from` several on these same seeds is partly lucky: on average by
    at most the expected maximum of that many normal errors (Blom 1958). So the low end moves down
    by the first's luck, and the high end up by the second's. With too few seeds both ends are NaN.
    """
    from scipy.special import ndtri

    value = float(first.values[0] - second.values[0])
    if np.isnan([first.own_noise[0], second.own_noise[0]]).any():
        return Difference(value, np.nan, np.nan)
    variances, freedoms = np.array([np.array(e.variances())[:, 0] for e in (first, second)]).T
    reach = _t(_RISK / 2, _satterthwaite(variances, freedoms)) * np.sqrt(variances.sum())
    counts = np.array(chosen_from)
    below, above = (reach + ndtri((counts - 0.375) / (counts + 0.25)) * np.sqrt(variances)).tolist()
    return Difference(value, value - below, value + above)


def _bounds(values: np.ndarray, known: tuple[float, float]) -> tuple[float, float]:
    """The floor and the ceiling: where several runs have exactly the lowest or highest value, that.

    Otherwise they are the `known` ones, unless a value beyond them shows that they do not apply.
    """
    if not len(values):
        return known
    low, high = values.min(), values.max()
    floor, ceiling = known if known[0] <= low and high <= known[1] else UNBOUNDED
    return (
        low if (values == low).sum() >= _RUNS_AT_A_BOUND else floor,
        high if (values == high).sum() >= _RUNS_AT_A_BOUND else ceiling,
    )
