"""Fits ratings to the results of games: Bradley and Terry's model, on the Elo scale.

A player who is rated d higher is expected to take 1 / (1 + 10^(-d / 400)) of the points, where a
win is one point and a draw is half of one.
"""

import math
from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from packtune.store.tournament import Match

PRIOR_DEVIATION = 1000.0
"""Of the normal prior on each rating, around 0. It keeps an unbeaten player's rating finite."""
_ELO = 400 / math.log(10)


def expected_result(lead: ArrayLike) -> np.ndarray:
    """The mean result, from -1 to 1, of a player whose rating is this far above the other's."""
    return np.asarray(np.tanh(np.asarray(lead, float) / (2 * _ELO)))


def fit_ratings(matches: Iterable[Match], known: Mapping[str, float]) -> dict[str, float]:
    """The most probable rating of each player of these matches, given those that are `known`.

    They are rounded to a tenth of a point, so that they are the same on any machine.
    """
    from scipy.optimize import minimize

    matches = sorted(matches)
    names = sorted({name for each in matches for name in each.players} - known.keys())
    if not names:
        return {}
    place = {name: at for at, name in enumerate([*names, *known])}
    first, second = np.array([[place[name] for name in each.players] for each in matches]).T
    points = np.array([each.wins + each.draws / 2 for each in matches])
    games = np.array([each.games for each in matches])
    fixed, pull = np.array(list(known.values())) / _ELO, (_ELO / PRIOR_DEVIATION) ** 2

    def leads(free: np.ndarray, others: np.ndarray) -> np.ndarray:
        strengths = np.concatenate([free, others])
        return np.asarray(strengths[first] - strengths[second])

    def by_player(each_match: np.ndarray) -> np.ndarray:
        ahead, behind = (np.bincount(side, each_match, len(place)) for side in (first, second))
        return np.asarray(ahead - behind)[: len(names)]

    def loss(free: np.ndarray) -> tuple[float, np.ndarray]:
        lead = leads(free, fixed)
        surprise = games * np.logaddexp(0, lead) - points * lead
        excess = games * (1 + np.tanh(lead / 2)) / 2 - points
        return surprise.sum() + pull * (free * free).sum() / 2, by_player(excess) + pull * free

    def curvature(free: np.ndarray, step: np.ndarray) -> np.ndarray:
        weights = games * (1 - np.tanh(leads(free, fixed) / 2) ** 2) / 4
        return by_player(weights * leads(step, 0 * fixed)) + pull * step

    start, options = np.zeros(len(names)), {"gtol": 1e-7}
    with threadpool_limits(1, "blas"):
        found = minimize(loss, start, (), "trust-ncg", jac=True, hessp=curvature, options=options)
    return dict(zip(names, ((_ELO * found.x).round(1) + 0.0).tolist(), strict=True))
