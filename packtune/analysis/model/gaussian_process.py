"""Gaussian-process regression for few, noisy results (Rasmussen and Williams 2006)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

# The median, and the spread of the logarithm: of a length scale, the signal and the noise.
_LENGTH, _SIGNAL, _NOISE = (0.6, 0.7), (0.7, 0.7), (0.2, 0.8)
_ROOT_5 = 5**0.5


def _gaps(first: np.ndarray, second: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """[first, second, axes]: the squared distances along each axis."""
    gaps = np.square(first[:, None] - second[None])
    return gaps if ordered.all() else np.where(ordered, gaps, 0.25 * (gaps > 0))


def _matern(squared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The Matérn 5/2 correlation at these squared distances, and its derivative by them."""
    scaled = _ROOT_5 * np.sqrt(squared)
    decay = np.exp(-scaled)
    return (1 + scaled + scaled**2 / 3) * decay, -5 / 6 * (1 + scaled) * decay


@dataclass(frozen=True)
class GaussianProcess:
    positions: np.ndarray
    values: np.ndarray
    noise_factors: np.ndarray
    ordered: np.ndarray
    lengths: np.ndarray
    signal: float
    noise: float
    mean: float

    @staticmethod
    def fit(
        positions: np.ndarray, values: np.ndarray, noise_factors: np.ndarray, ordered: np.ndarray
    ) -> "GaussianProcess":
        from scipy.linalg import cho_factor, cho_solve
        from scipy.optimize import minimize

        gaps, count = _gaps(positions, positions, ordered), len(values)
        medians, spreads = np.array([*[_LENGTH] * len(ordered), _SIGNAL, _NOISE]).T
        usual, mean = np.log(medians), 0.0

        def loss(logs: np.ndarray) -> tuple[float, np.ndarray]:
            rates, (signal, noise) = np.exp(-2 * logs[:-2]), np.exp(logs[-2:])
            correlations, slopes = _matern(gaps @ rates)
            factor = cho_factor(signal * correlations + 1 + np.diag(noise * noise_factors), True)
            inverse = cho_solve(factor, np.eye(count))
            weights = inverse @ values
            misfit = (inverse - np.outer(weights, weights)) / 2
            by_lengths = -2 * signal * rates * np.tensordot(misfit * slopes, gaps, 2)
            by_variances = (
                signal * np.vdot(misfit, correlations),
                noise * misfit.diagonal() @ noise_factors,
            )
            surprise = (logs - usual) / spreads
            total = (
                values @ weights / 2 + np.log(factor[0].diagonal()).sum() + surprise @ surprise / 2
            )
            return total, np.r_[by_lengths, by_variances] + surprise / spreads

        bounds = np.column_stack([usual - 3 * spreads, usual + 3 * spreads])
        found = minimize(loss, usual, jac=True, bounds=bounds, options={"ftol": 1e-4}).x
        *lengths, signal, noise = np.exp(found.round(2))
        return GaussianProcess(
            positions, values, noise_factors, ordered, np.array(lengths), signal, noise, mean
        )

    def covariance(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return 1 + self.signal * _matern(_gaps(first, second, self.ordered) @ self.lengths**-2)[0]

    @cached_property
    def _whitener(self) -> np.ndarray:
        noisy = self.covariance(self.positions, self.positions) + np.diag(
            self.noise * self.noise_factors
        )
        return np.linalg.inv(np.linalg.cholesky(noisy))

    def predict(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The mean and the deviation of the true value at each position, without seed noise."""
        whitened = self._whitener @ self.covariance(self.positions, positions)
        variances = 1 + self.signal - np.square(whitened).sum(axis=0)
        return self._whitener @ self.values @ whitened, np.sqrt(variances.clip(1e-12))
