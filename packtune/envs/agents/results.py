"""Says who has won a game, from its agents' returns."""

from collections.abc import Sequence

import numpy as np

_RELATIVE, _ABSOLUTE = 1e-6, 1e-12


def seats_of(sides: Sequence[Sequence[int]], agents: int) -> np.ndarray:
    """Whether each agent belongs to each side, [sides, agents]."""
    return np.array([np.isin(np.arange(agents), side) for side in sides])


def mean_where(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The mean along the last axis of those that count; NaN where none does."""
    with np.errstate(invalid="ignore"):
        return np.where(counts, values, 0.0).sum(axis=-1) / counts.sum(axis=-1)


def leads(returns: np.ndarray, is_own: np.ndarray, took_part: np.ndarray) -> np.ndarray:
    """How much more a player's agents earned on average than the rest. All are [..., agents].

    NaN where either player had no agent that took part, so that it was no game between them.
    """
    own, others = (mean_where(returns, each & took_part) for each in (is_own, ~is_own))
    return np.where(np.isclose(own, others, _RELATIVE, _ABSOLUTE), 0.0, own - others)


def results(by_seat: np.ndarray) -> np.ndarray:
    """1, 0 or -1 for each of a player's games, from its leads in each seat, [..., seats].

    Games that are only won, drawn or lost each count alone. Where the leads differ in size, a seat
    may lead whoever holds it, as the hunters of a chase do. So all then get the sign of their sum,
    as in duplicate bridge. A lead of NaN is left out.
    """
    known = np.nan_to_num(by_seat)
    largest, total = abs(known).max(axis=-1, keepdims=True), known.sum(axis=-1, keepdims=True)
    are_alike = ((known == 0) | np.isclose(abs(known), largest, _RELATIVE, 0)).all(
        -1, keepdims=True
    )
    together = np.where(abs(total) <= _RELATIVE * largest, 0.0, np.sign(total))
    return np.where(are_alike, np.sign(known), together)
