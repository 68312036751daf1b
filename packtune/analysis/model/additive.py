"""Splits results into the effect of each axis, of pairs of axes, and noise, for a report's claims.

The search's own model expects every axis to matter, and the best to lie near the first guess. This
one expects nothing. Each effect is a Gaussian process whose variance is chosen by restricted
likelihood, and may be 0 (as in Wahba's smoothing-spline ANOVA). All are fitted together, so an axis
gets no credit for having moved along with another. The constants were chosen with
benchmarks/parameter_claims.py.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from packtune.analysis.statistics import Share

Term = tuple[int, ...]
"""The axes of an effect: none for the overall level, one, or a pair."""

# The kernel along an ordered axis: Matérn 3/2, a straight line, and a little for each knot alone.
_KNOTS, _LENGTH, _SLOPE, _ROUGHNESS = 13, 0.4, 4, 0.003
_MOST_SHAPES, _SHAPES_IN_A_PAIR, _PAIRED_AXES = 64, 4, 5
# What an effect's variance may be, as a multiple of the noise's.
_VARIANCES = np.r_[0, np.geomspace(1e-3, 300, 23)]
# The log likelihood that an effect must add to be kept, by its number of axes.
_PRICES = {1: 0.5, 2: 2.5}
# The share of the noise that the rows of one draw may have in common.
_COMMON = (0, 0.2, 0.4, 0.6, 0.8, 0.9, 0.97, 0.995)
# The variance of the noise at least, and that which an effect is allowed while it is measured.
_LEAST_NOISE, _OPEN_MIND = 0.003, 0.15
_PASSES, _SAMPLES = 3, 400


class Basis(NamedTuple):
    """The `shapes` that an axis's effect is a sum of, as [knots, shapes], smoothest first.

    They are orthogonal, and average 0. Standard normal weights give an effect a variance of 1.
    """

    knots: np.ndarray
    shapes: np.ndarray

    @staticmethod
    def of(options: int, is_ordered: bool) -> "Basis":
        """The basis for so many options, which lie as in `Coordinates`; 0 for a range."""
        is_fine = is_ordered and not 0 < options <= _KNOTS
        knots = np.linspace(0, 1, _KNOTS) if is_fine else (np.arange(options) + 0.5) / options
        gaps = 3**0.5 * np.abs(knots[:, None] - knots) / _LENGTH
        smooth = (1 + gaps) * np.exp(-gaps) + _SLOPE * np.outer(knots, knots)
        kernel = is_ordered * smooth + _ROUGHNESS * np.eye(len(knots))
        kernel = kernel - kernel.mean(axis=0) - kernel.mean(axis=1)[:, None] + kernel.mean()
        sizes, shapes = (each[..., :0:-1][..., :_MOST_SHAPES] for each in np.linalg.eigh(kernel))
        return Basis(knots, shapes * np.sqrt(sizes * len(knots) / sizes.sum()))

    def at(self, positions: np.ndarray) -> np.ndarray:
        """[positions, shapes]. All are 0 at NaN, where the axis does not apply."""
        columns = [np.interp(positions, self.knots, shape) for shape in self.shapes.T]
        return np.nan_to_num(np.reshape(columns, (len(columns), len(positions))).T)


class _Choice(NamedTuple):
    """The variance of each effect that is kept, and the share of the noise that is `common`."""

    variances: Mapping[Term, float]
    common: float

    def without(self, terms: Iterable[Term]) -> "_Choice":
        dropped = set(terms)
        return _Choice({t: s for t, s in self.variances.items() if t not in dropped}, self.common)


class _Regression:
    """Bayesian regression on blocks of features. After the start, the rows' number costs nothing.

    Column 0 of its matrices is that of the targets. The scale of the noise is integrated out.
    """

    def __init__(
        self, blocks: Mapping[Term, np.ndarray], targets: np.ndarray, draws: np.ndarray
    ) -> None:
        ends = np.cumsum([1, *(each.shape[1] for each in blocks.values())])
        self.columns = dict(zip(blocks, map(np.arange, ends, ends[1:]), strict=True))
        rows, self._counts = np.column_stack([targets, *blocks.values()]), np.bincount(draws)
        self._freedoms, starts = len(targets) - 1, self._counts.cumsum() - self._counts
        sums = np.add.reduceat(rows[np.argsort(draws, kind="stable")], starts)
        by_count = {n: sums[self._counts == n] for n in np.unique(self._counts)}
        between = {n: each.T @ each / n for n, each in by_count.items()}
        within = rows.T @ rows - sum(between.values())
        within[0, 0] += _LEAST_NOISE * len(targets)
        self._grams: dict[float, np.ndarray] = {}
        for common in _COMMON if self._counts.max() > 1 else _COMMON[:1]:
            shrunk = (each / (1 + common * (n - 1)) for n, each in between.items())
            self._grams[common] = sum(shrunk, within / (1 - common))

    def _root(self, choice: _Choice, last: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The kept effects' columns, the root of their weights' precision, and `last` whitened."""
        from scipy.linalg import solve_triangular

        kept, gram = choice.variances.items(), self._grams[choice.common]
        columns = np.concatenate([self.columns[term] for term, _ in kept])
        prior = np.concatenate([np.full(len(self.columns[term]), 1 / s) for term, s in kept])
        root = np.linalg.cholesky(gram[columns][:, columns] + np.diag(prior))
        whitened = solve_triangular(root, gram[columns][:, last], lower=True, check_finite=False)
        return columns, root, whitened

    def merit(self, choice: _Choice) -> float:
        """The log likelihood of a choice, less the price of its effects."""
        (_, root, whitened), common = self._root(choice, np.zeros(1, int)), choice.common
        misfit = self._grams[common][0, 0] - np.square(whitened).sum()
        volume = sum(len(self.columns[term]) * np.log(s) for term, s in choice.variances.items())
        volume += np.log1p(common * (self._counts - 1)).sum() + 2 * np.log(root.diagonal()).sum()
        volume += (self._counts - 1).sum() * np.log1p(-common)
        price = sum(_PRICES[len(term)] for term in choice.variances if term)
        return float(-(volume + self._freedoms * np.log(misfit)) / 2 - price)

    def improved(self, choice: _Choice, terms: Sequence[Term]) -> _Choice:
        """Choose each of these effects' variances in turn, given the others (Tipping 2003)."""
        for _ in range(_PASSES):
            before = choice
            choice = max((choice._replace(common=each) for each in self._grams), key=self.merit)
            for term in terms:
                choice, last = choice.without([term]), np.r_[0, self.columns[term]]
                *_, whitened = self._root(choice, last)
                left = self._grams[choice.common][last][:, last] - whitened.T @ whitened
                sizes, directions = np.linalg.eigh(left[1:, 1:])
                growth = 1 + np.outer(_VARIANCES, sizes.clip(0))
                explained = _VARIANCES * (np.square(left[0, 1:] @ directions) / growth).sum(axis=1)
                losses = np.log(growth).sum(axis=1) + 2 * _PRICES[len(term)] * (_VARIANCES > 0)
                losses += self._freedoms * np.log(left[0, 0] - explained)
                if best := _VARIANCES[losses.argmin()]:
                    choice = choice._replace(variances={**choice.variances, term: best})
            if choice == before:
                break
        return choice

    def posterior(self, choice: _Choice) -> tuple[np.ndarray, np.ndarray, float]:
        """Each column's mean weight, a root of their covariance, and the variance of the noise."""
        columns, root, whitened = self._root(choice, np.zeros(1, int))
        gram, inverse = self._grams[choice.common], np.linalg.inv(root)
        noise = float(gram[0, 0] - np.square(whitened).sum()) / max(self._freedoms - 2, 1)
        means, spread = np.zeros(len(gram)), np.zeros((len(gram), len(columns)))
        means[columns], spread[columns] = whitened[:, 0] @ inverse, noise**0.5 * inverse.T
        return means[1:], spread[1:], noise


class AdditiveModel:
    """A fit of standardised `targets` at `positions`, which are [rows, axes].

    Rows with the same number in `draws` may share an error, as the seeds of one config share what
    the model has missed about it. `noise` is the deviation of a row. Use it within `one_thread`.
    """

    def __init__(
        self, bases: Sequence[Basis], positions: np.ndarray, targets: np.ndarray, draws: np.ndarray
    ) -> None:
        self._bases = bases
        varied = [at for at, basis in enumerate(bases) if basis.shapes.size]
        self._terms: list[Term] = [(axis,) for axis in varied]
        choice = _Choice({(): 1e4}, 0)
        if varied[_PAIRED_AXES:]:
            alone = _Regression(self._blocks(positions), targets, draws)
            choice = alone.improved(choice, self._terms)
            varied.sort(key=lambda axis: -choice.variances.get((axis,), 0))
        self._terms += itertools.combinations(varied[:_PAIRED_AXES], 2)
        self._regression = _Regression(self._blocks(positions), targets, draws)
        self._choice = self._regression.improved(choice, self._terms)
        self._weights, _, noise = self._regression.posterior(self._choice)
        self.noise = noise**0.5

    def _blocks(self, positions: np.ndarray) -> dict[Term, np.ndarray]:
        single = [basis.at(each) for basis, each in zip(self._bases, positions.T, strict=True)]
        blocks: dict[Term, np.ndarray] = {(): np.ones((len(positions), 1))}
        for term in self._terms:
            blocks[term] = single[term[0]]
            if term[1:]:
                first, second = (single[axis][:, :_SHAPES_IN_A_PAIR] for axis in term)
                blocks[term] = (first[:, :, None] * second[:, None]).reshape(len(positions), -1)
        return blocks

    def is_shown(self, axis: int, false_alarms: float) -> bool:
        """Whether an axis has an effect: a likelihood-ratio test, with Bonferroni's correction.

        The other axes are fitted anew without it, so it fails where they could explain as much.
        """
        from scipy.special import ndtri

        regression, choice = self._regression, self._choice
        bar = ndtri(false_alarms / len(self._bases)) ** 2 / 2
        needed = regression.merit(choice) - bar
        rest = choice.without(term for term in self._terms if axis in term)
        if regression.merit(rest) >= needed:
            return False
        rest = regression.improved(rest, [term for term in self._terms if axis not in term])
        return bool(regression.merit(rest) < needed)

    def _open_minded(self, axis: int) -> tuple[np.ndarray, np.ndarray]:
        """The weights and their spread, with room for an effect of this axis if none was kept."""
        variances = dict(self._choice.variances)
        if (axis,) in self._terms:
            variances[axis,] = max(variances.get((axis,), 0), _OPEN_MIND / self.noise**2)
        return self._regression.posterior(self._choice._replace(variances=variances))[:2]

    def predict(self, axis: int, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means at positions that differ in an axis, and a root of their covariance."""
        features = np.hstack(list(self._blocks(positions).values()))
        means, spread = self._open_minded(axis)
        return features @ means, features @ spread

    def share(self, axis: int) -> Share:
        """The share of the variance that an axis alone would explain if all were sampled evenly."""
        if (axis,) not in self._terms:
            return Share(np.nan, 0, 1)
        sizes = np.zeros(len(self._weights))
        for term in self._terms:
            each = [np.square(self._bases[at].shapes).mean(axis=0) for at in term]
            size = np.outer(*(e[:_SHAPES_IN_A_PAIR] for e in each)).ravel() if term[1:] else each[0]
            sizes[self._regression.columns[term] - 1] = size
        own, parts = self._regression.columns[axis,] - 1, sizes * self._weights**2
        rest = parts.sum() - parts[own].sum() + self.noise**2
        means, spread = (each[own] for each in self._open_minded(axis))
        # A root that is unique, so that the samples do not depend on the order of the effects.
        root = np.linalg.cholesky(spread @ spread.T)
        weights = means + np.random.default_rng(0).normal(size=(_SAMPLES, len(own))) @ root.T
        variances = np.r_[parts[own].sum(), np.quantile(weights**2 @ sizes[own], [0.025, 0.975])]
        value, low, high = (variances / (variances + rest)).tolist()
        return Share(value, min(low, value), max(high, value))
