"""A stack's state: every tensor that outlives an iteration, by name, with the run as first axis.

Checkpoints store these names, so they never change.
"""

import numpy as np
from torch import Tensor

Tensors = dict[str, Tensor]
Arrays = dict[str, np.ndarray]
"""One run's part of the state, without the first axis."""

MOMENTS = "observation_moments"


def policy_names(state: Tensors | Arrays) -> list[str]:
    """The entries that make up a policy. `MOMENTS` exists only under `normalize_observations`."""
    return [name for name in ("weights", MOMENTS) if name in state]
