"""Gaussian-process regression for few, noisy results (Rasmussen and Williams 2006).

Values are standardised, and positions are those of `Coordinates`. Before any result, the value is
expected to fall with the square of the distance from a first guess. Results may tilt and bend that
bowl along each axis, and along each direction in which several axes act alike. A Matérn 5/2 term
with a length for each axis holds all else. The constants were chosen on the development tasks of
benchmarks/searching/.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

# The bowl's depth at a distance of 1: from a guess, or from the middle of an axis that has none.
_FROM_A_GUESS, _FROM_THE_MIDDLE = 3.0, 1.0
# Beyond this many configs the bowl flattens, so that it cannot outweigh a faint, real slope.
_FADES_FROM = 24
# The variances of its tilt and its bend along an axis, and along a direction.
_ALONG_AN_AXIS, _ALONG_A_DIRECTION = (0.4, 2.0), (1.0, 3.0)
# The median, and the spread of the logarithm: of a length, the Matérn term's variance, the noise's.
_LENGTH, _SIGNAL, _NOISE = (0.7, 0.7), (0.7, 0.7), (0.4, 0.6)
# How far apart any two options of an axis without order lie.
_APART = 0.4
_FEWEST_TO_FIT, _PAIRS_AT_ONCE = 4, 200_000


class Geometry(NamedTuple):
    """Which axes are `ordered`, and the position of the first `guess`: NaN where there is none.

    `directions` has a row for each of `Directions`, with how far each axis moves along it.
    """

    ordered: np.ndarray
    guess: np.ndarray
    directions: np.ndarray

    def gaps(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """[first, second, axes]: the squared distances along each axis."""
        gaps = np.square(first[:, None] - second[None])
        return gaps if self.ordered.all() else np.where(self.ordered, gaps, _APART**2 * (gaps > 0))

    def _offsets(self, positions: np.ndarray) -> np.ndarray:
        offsets = positions - np.nan_to_num(self.guess, nan=0.5)
        return np.where(self.ordered, offsets, _APART * (offsets != 0) * ~np.isnan(self.guess))

    def expected(self, positions: np.ndarray) -> np.ndarray:
        depths = np.where(np.isnan(self.guess), _FROM_THE_MIDDLE, _FROM_A_GUESS)
        return np.asarray(-np.square(self._offsets(positions)) @ depths)

    def trends(self, positions: np.ndarray) -> np.ndarray:
        """The features whose weights have a standard normal prior: a level, tilts and bends."""
        offsets, columns = self._offsets(positions), [np.ones(len(positions))]
        lengths = np.linalg.norm(self.directions, axis=1).clip(1e-9)
        along = offsets @ self.directions.T / lengths
        for each, (tilt, bend) in ((offsets, _ALONG_AN_AXIS), (along, _ALONG_A_DIRECTION)):
            columns += [tilt**0.5 * each, bend**0.5 * each**2]
        return np.column_stack(columns)


class Data(NamedTuple):
    """Results, a row each. A `noise` of 2 is twice the usual variance, and 1/3 that of 3 seeds.

    `source` is 0 for this sweep's. Those of each other source may share an unknown offset.
    """

    positions: np.ndarray
    values: np.ndarray
    noise: np.ndarray
    source: np.ndarray


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The correlation at these squared distances, and its derivative by them."""
    scaled = np.sqrt(5 * squared)
    decay = np.exp(-scaled)
    return (1 + scaled + scaled**2 / 3) * decay, -5 / 6 * (1 + scaled) * decay


def _inverse_root(covariance: np.ndarray) -> np.ndarray:
    """The inverse of a covariance's lower Cholesky factor."""
    from scipy.linalg import solve_triangular

    root = np.linalg.cholesky(covariance)
    return np.asarray(solve_triangular(root, np.eye(len(root)), lower=True, check_finite=False))


@dataclass(frozen=True)
class GaussianProcess:
    """What some results say about the true value at any position. Make one with `fit`."""

    data: Data
    geometry: Geometry
    lengths: np.ndarray
    signal: float
    noise: float
    depth: float
    """How much of the bowl is left."""

    @staticmethod
    def fit(data: Data, geometry: Geometry) -> "GaussianProcess":
        """Choose the most probable lengths and variances."""
        from scipy.optimize import minimize

        medians, spreads = np.array([*[_LENGTH] * len(geometry.ordered), _SIGNAL, _NOISE]).T
        depth = min(_FADES_FROM / len(data.values), 1)
        usual = GaussianProcess(data, geometry, medians[:-2], medians[-2], medians[-1], depth)
        if len(data.values) < _FEWEST_TO_FIT:
            return usual
        gaps, centre = geometry.gaps(data.positions, data.positions), np.log(medians)

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            rates, (signal, noise) = np.exp(-2 * logs[:-2]), np.exp(logs[-2:])
            correlations, slopes = _matern(gaps @ rates)
            root = _inverse_root(
                signal * correlations + usual.unfitted + np.diag(noise * data.noise)
            )
            inverse, surprise = root.T @ root, (logs - centre) / spreads
            weights = inverse @ usual.residuals
            misfit = (inverse - np.outer(weights, weights)) / 2
            gradient = np.r_[
                -2 * signal * rates * np.tensordot(misfit * slopes, gaps, 2),
                signal * np.vdot(misfit, correlations),
                noise * misfit.diagonal() @ data.noise,
            ]
            squares = usual.residuals @ weights + surprise @ surprise
            return squares / 2 - np.log(root.diagonal()).sum(), gradient + surprise / spreads

        bounds = np.column_stack([centre - 5 * spreads, centre + 5 * spreads])
        found = minimize(loss, centre, jac=True, bounds=bounds, options={"ftol": 1e-3}).x
        # Rounded, so that another processor's last bits change no decision.
        found = np.exp(found.round(2))
        return replace(usual, lengths=found[:-2], signal=found[-2], noise=found[-1])

    @cached_property
    def residuals(self) -> np.ndarray:
        """The values less the bowl."""
        return np.asarray(
            self.data.values - self.depth * self.geometry.expected(self.data.positions)
        )

    @cached_property
    def _offsets(self) -> np.ndarray:
        source = self.data.source
        return np.asarray((source[:, None] == source) & (source > 0))

    @cached_property
    def unfitted(self) -> np.ndarray:
        """The part of the results' covariance that no fitted number enters."""
        trends = self.geometry.trends(self.data.positions)
        return np.asarray(trends @ trends.T + self._offsets)

    def _prior(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        # A block of rows at a time, since the gaps have a number for each pair and axis.
        blocks = np.array_split(first, len(first) * len(second) // _PAIRS_AT_ONCE + 1)
        squared = [self.geometry.gaps(each, second) @ self.lengths**-2 for each in blocks]
        correlations, _ = _matern(np.vstack(squared))
        trends = self.geometry.trends(first) @ self.geometry.trends(second).T
        return np.asarray(self.signal * correlations + trends)

    @cached_property
    def _whitener(self) -> np.ndarray:
        positions, noise = self.data.positions, np.diag(self.noise * self.data.noise)
        return _inverse_root(self._prior(positions, positions) + self._offsets + noise)

    def _whitened(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self._whitener @ self._prior(self.data.positions, positions))

    def _mean(self, positions: np.ndarray, whitened: np.ndarray) -> np.ndarray:
        learnt = self._whitener @ self.residuals @ whitened
        return np.asarray(self.depth * self.geometry.expected(positions) + learnt)

    def predict(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of the true value at each position, without seed noise."""
        whitened = self._whitened(positions)
        variances = self.signal + np.square(self.geometry.trends(positions)).sum(axis=1)
        variances -= np.square(whitened).sum(axis=0)
        return self._mean(positions, whitened), np.sqrt(variances.clip(0))

    def predict_jointly(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The means of the true values at these positions, and their covariance."""
        whitened = self._whitened(positions)
        covariance = self._prior(positions, positions) - whitened.T @ whitened
        return self._mean(positions, whitened), covariance

    def expecting(self, positions: np.ndarray) -> "GaussianProcess":
        """This process once runs at these positions have come out just as it predicts."""
        count, (means, _) = len(positions), self.predict(positions)
        added = Data(positions, means, np.ones(count), np.zeros(count, int))
        return replace(self, data=Data(*map(np.concatenate, zip(self.data, added, strict=True))))
