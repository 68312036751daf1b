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

# In the opening, each axis leaves the guess in this share of the configs. It then lands within
# this part of the way from an end of its range to the guess.
_MOVED, _REACH = 0.5, 0.7
_LEADERS, _MOST_ON_FRONT = 5, 12
# The candidates of a round: near the leaders, near the guess, and anywhere.
_NEAR_LEADERS, _NEAR_GUESS, _ANYWHERE = 200, 100, 50
_STEPS = (0.07, 0.15, 0.3)
# A config of four times the cost must promise twice as much. Only the most promising are priced.
_COST_EXPONENT, _PRICED = 0.5, 48
# From this many results on, one run in four gives a leader another seed.
_REPEATS_FROM, _REPEAT_EVERY = 8, 4


def opening(guess: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """The positions to try before there are results: [count, axes].

    It is a Latin hypercube, so every axis soon meets both its ends. But an axis with a guess keeps
    that in half of the rows, so that what spoils or mends a config can be told from the rest.
    """
    spread = (np.argsort(random.random((count, len(guess))), axis=0) + random.random()) / max(
        count, 1
    )
    below, above = spread / _MOVED, (1 - spread) / _MOVED
    moved = np.where(below < guess, _REACH * below, 1 - _REACH * above)
    stays = (below >= guess) & (above >= 1 - guess)
    return np.asarray(np.where(stays, guess, np.where(np.isnan(guess), spread, moved)))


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
        candidates = self._candidates(leaders, count)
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
            if len(self.tried) >= _REPEATS_FROM and not slot % _REPEAT_EVERY:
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

    def _candidates(self, leaders: np.ndarray, count: int) -> np.ndarray:
        """The leaders, and then random positions. A large round gets more of them."""
        random, scale = self.random, max(count / _ANYWHERE / 4, 1)
        guess = np.nan_to_num(self.first.process.geometry.guess, nan=0.5)

        def near(centres: np.ndarray, steps: np.ndarray | float, share: float) -> np.ndarray:
            moves = steps * random.normal(size=centres.shape)
            return np.asarray(centres + moves * (random.random(centres.shape) < share))

        centres = random.choice(leaders if len(leaders) else [guess], int(scale * _NEAR_LEADERS))
        others = [
            near(centres, random.choice(_STEPS, (len(centres), 1)), 0.6),
            near(np.tile(guess, (int(scale * _NEAR_GUESS), 1)), max(_STEPS), 0.7),
            random.random((int(scale * _ANYWHERE), len(guess))),
        ]
        return np.vstack([leaders, np.unique(self.coordinates.snapped(np.vstack(others)), axis=0)])


def _best_value_first(worth: np.ndarray, cost: Callable[[int], float]) -> list[int]:
    order = np.argsort(-worth, kind="stable").tolist()
    priced = sorted(order[:_PRICED], key=lambda at: -worth[at] / cost(at) ** _COST_EXPONENT)
    return [*priced, *order[_PRICED:]]
