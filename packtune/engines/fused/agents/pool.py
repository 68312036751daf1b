"""A self-play run's pool of its own earlier policies, which lies in the stack's state.

The pool is a uniform sample of the policies with which the run's iterations began (reservoir
sampling). So the run meets its whole past, as in fictitious self-play (Heinrich et al. 2015), and
cannot win by forgetting how to beat an old strategy.
"""

from collections.abc import Sequence

import numpy as np

from packtune.engines.fused.members import Member
from packtune.engines.fused.state import Arrays, Tensors, policy_names, prefixed
from packtune.engines.seeding import Stream, generator

_POOL = "pool/"


def empty_pool(size: int, policy: Arrays) -> Arrays:
    """One run's entries of the state, for policies whose entries have these shapes."""
    return prefixed(_POOL, {n: np.zeros((size, *x.shape), x.dtype) for n, x in policy.items()})


def places(seed: int, iteration: int, size: int) -> tuple[int | None, int]:
    """Where an iteration's policy joins the pool, if it does, and the place of its opponent."""
    drawn = generator(seed, Stream.POOL, iteration)
    joins = iteration if iteration < size else int(drawn.integers(iteration + 1))
    return joins if joins < size else None, int(drawn.integers(min(iteration + 1, size)))


def next_opponents(members: Sequence[Member], state: Tensors) -> Tensors:
    """Offer each run's policy to its pool. Returns the policy that each meets in this iteration."""
    pool = {name: state[_POOL + name] for name in policy_names(state)}
    size = pool["weights"].shape[1]
    joining, met = zip(*(places(x.run.seed, x.iterations, size) for x in members), strict=True)
    rows = [row for row, place in enumerate(joining) if place is not None]
    for name, kept in pool.items():
        kept[rows, [joining[row] for row in rows]] = state[name][rows]
    return {name: kept[range(len(members)), met] for name, kept in pool.items()}
