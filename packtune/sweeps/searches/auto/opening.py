"""The positions that `method: auto` tries around its guess before there are results."""

import numpy as np

from packtune.analysis.model.gaussian_process import Geometry

# As steps in `Directions`: bolder; gentler and looking further ahead; and looking less far.
_PROBES, _STEP = np.array([(1, 1, 0), (1, -1, 1), (1, 0, -1)]), 0.25
# In the other rows, each axis leaves the guess in this share. It then lands within this part of
# the way from an end of its range to the guess.
_MOVED, _REACH = 0.5, 0.7


def opening(geometry: Geometry, count: int, random: np.random.Generator) -> np.ndarray:
    """[count, axes]: the changes that most often help an RL config, and then far ones."""
    moves = (_STEP * _PROBES @ geometry.directions).tolist()
    distinct = [each for each in dict.fromkeys(map(tuple, moves)) if any(each)][:count]
    probes = np.nan_to_num(geometry.guess, nan=0.5) + np.reshape(distinct, (-1, len(moves[0])))
    return np.vstack([probes.clip(0, 1), _scattered(geometry.guess, count - len(probes), random)])


def _scattered(guess: np.ndarray, count: int, random: np.random.Generator) -> np.ndarray:
    """A Latin hypercube, so that every axis soon meets both its ends.

    An axis with a guess keeps that in half of the rows, so that what spoils or mends a config can
    be told from the rest.
    """
    order = np.argsort(random.random((count, len(guess))), axis=0)
    spread = (order + random.random()) / max(count, 1)
    below, above = spread / _MOVED, (1 - spread) / _MOVED
    moved = np.where(below < guess, _REACH * below, 1 - _REACH * above)
    stays = (below >= guess) & (above >= 1 - guess)
    return np.asarray(np.where(stays, guess, np.where(np.isnan(guess), spread, moved)))
