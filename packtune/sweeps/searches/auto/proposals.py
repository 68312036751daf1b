"""Chooses the positions that `method: auto` tries next. It knows nothing of configs or runs."""

import functools
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from packtune.analysis.model.beliefs import Belief
from packtune.analysis.model.coordinates import Coordinates
from packtune.analysis.ranking.front import undominated
from packtune.resources.run_time import RunTime

_LEADERS, _MOST_ON_FRONT = 5, 12
# The candidates of a round: near the leaders, near the guess, and anywhere.
_NEAR_LEADERS, _NEAR_GUESS, _ANYWHERE = 200, 100, 50
_STEPS = (0.07, 0.15, 0.3)
# Then so many more near the best predicted of those, for each of these steps in turn.
_UPHILL, _UPHILL_STEPS = 100, (0.2, 0.1)
# A config of four times the cost must promise twice as much. Only the most promising are priced.
_COST_EXPONENT, _PRICED = 0.5, 48
# From this many results on, one run in four gives a leader another seed.
_REPEATS_FROM, _REPEAT_EVERY = 8, 4


def knowledge_gradient(leads: np.ndarray, variances: np.ndarray, noise: float) -> np.ndarray:
    """How much one more noisy run of each candidate is expected to raise the best prediction.

    `leads` are their predictions less the best so far (Frazier et al. 2008).
    """
    from scipy.special import ndtr

    changes = np.maximum(variances, 1e-9) / np.sqrt(np.maximum(variances, 0) + noise)
    z = leads / changes
    density = np.exp(-(z**2) / 2) / math.sqrt(2 * math.pi)
    return np.asarray(changes * (z * ndtr(z) + density))


Price = Callable[[np.ndarray], tuple[Hashable, RunTime]]
"""Gives the shape and the modelled time of a run at a position."""


@dataclass(frozen=True)
class Proposer:
    """Fills a round with the runs that are worth most for their cost.

    `tried` are the positions that have finished, and `pending` those that still train. With a
    `second` objective, half of the runs look for the best config that reaches some level of that.
    """

    coordinates: Coordinates
    first: Belief
    second: Belief | None
    tried: np.ndarray
    pending: np.ndarray
    random: np.random.Generator

    def fill(self, count: int, add: Callable[[np.ndarray], bool], price: Price) -> None:
        """Choose `count` runs. `add` takes one at a position, unless none can be trained there."""
        leaders, process = self._leaders(), self.first.process
        candidates, anywhere = self._candidates(leaders, count)
        known = np.vstack([self.tried, self.pending])
        process = process.expecting(self.pending) if len(self.pending) else process
        (means, covariance), known_means = process.predict_jointly(candidates), self._mean(known)
        others, known_others = (self._mean(each, self.second) for each in (candidates, known))
        prices = functools.cache(lambda at: price(candidates[at]))
        shapes: set[Hashable] = set()

        def added_time(at: int) -> float:
            """A run of a shape that the round has already joins its stack, and so costs less."""
            shape, time = prices(at)
            return float(time.each if shape in shapes else time.of_stack(1))

        for slot in range(count):
            level = self._level(means, others)
            best = known_means[known_others >= level].max(initial=means.min())
            variances, is_allowed = covariance.diagonal().clip(0), others >= level
            worth = knowledge_gradient(means - best, variances, process.noise) * is_allowed
            order = _best_value_first(worth, added_time)
            if slot % _REPEAT_EVERY and self.random.random() < self.first.flat_share:
                # Ties show no slope, so the model would only go round and round the guess.
                order = [*self.random.permutation(anywhere).tolist(), *order]
            elif len(self.tried) >= _REPEATS_FROM and not slot % _REPEAT_EVERY:
                hopes = (means + np.sqrt(variances))[: len(leaders)]
                order = [*(at for at in np.argsort(-hopes).tolist() if is_allowed[at]), *order]
            if (chosen := next((at for at in order if add(candidates[at])), None)) is None:
                return
            shapes.add(prices(chosen)[0])
            known_means = np.append(known_means, means[chosen])
            known_others = np.append(known_others, others[chosen])
            row = covariance[chosen] / math.sqrt(variances[chosen] + process.noise)
            covariance = covariance - np.outer(row, row)

    def _mean(self, positions: np.ndarray, belief: Belief | None = None) -> np.ndarray:
        return (belief or self.first).process.predict(positions)[0]

    def _level(self, means: np.ndarray, others: np.ndarray) -> float:
        """What a run must reach of the second objective: nothing, or more than the best does."""
        if not self.second or self.random.random() < 0.5:
            return -np.inf
        return float(self.random.uniform(others[np.argmax(means)], others.max()))

    def _leaders(self) -> np.ndarray:
        tried = np.unique(self.tried, axis=0)
        means = self._mean(tried)
        order = np.argsort(-means, kind="stable")
        if not self.second or not len(tried):
            return tried[order[:_LEADERS]]
        rest = order[_LEADERS:]
        front = rest[undominated(means, self._mean(tried, self.second))[rest]]
        return tried[np.r_[order[:_LEADERS], front[:: len(front) // _MOST_ON_FRONT + 1]]]

    def _candidates(self, leaders: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The leaders and then random positions, and the rows of those that were drawn anywhere.

        A large round gets more. Some climb the model, so that a round can follow a slope far.
        """
        random, scale = self.random, max(count / _ANYWHERE / 4, 1)
        guess = np.nan_to_num(self.first.process.geometry.guess, nan=0.5)

        def near(centres: np.ndarray, steps: np.ndarray | float, share: float) -> np.ndarray:
            moves = steps * random.normal(size=centres.shape)
            is_moved = random.random(centres.shape) < share
            return self.coordinates.snapped(centres + moves * is_moved)

        centres = random.choice(leaders if len(leaders) else [guess], int(scale * _NEAR_LEADERS))
        others = [
            near(centres, random.choice(_STEPS, (len(centres), 1)), 0.6),
            near(np.tile(guess, (int(scale * _NEAR_GUESS), 1)), max(_STEPS), 0.7),
        ]
        anywhere = self.coordinates.snapped(random.random((int(scale * _ANYWHERE), len(guess))))
        latest = np.vstack([leaders, anywhere, *others])
        for step in _UPHILL_STEPS:
            best = latest[np.argsort(-self._mean(latest), kind="stable")[:_LEADERS]]
            others.append(latest := near(random.choice(best, _UPHILL), step, 0.5))
        distinct, rows = np.unique(np.vstack([anywhere, *others]), axis=0, return_inverse=True)
        return np.vstack([leaders, distinct]), len(leaders) + rows.ravel()[: len(anywhere)]


def _best_value_first(worth: np.ndarray, cost: Callable[[int], float]) -> list[int]:
    order = np.argsort(-worth, kind="stable").tolist()
    priced = sorted(order[:_PRICED], key=lambda at: -worth[at] / cost(at) ** _COST_EXPONENT)
    return [*priced, *order[_PRICED:]]
