"""A stack's state: every tensor that outlives an iteration, by name, with the run as first axis.

Checkpoints store these names, so they never change.
"""

import numpy as np
from torch import Tensor

Tensors = dict[str, Tensor]
Arrays = dict[str, np.ndarray]
"""One run's part of the state, without the first axis."""

MOMENTS = "observation_moments"
# Of each env's episode so far.
EPISODE_RETURNS, EPISODE_LENGTHS = "episode_returns", "episode_lengths"
