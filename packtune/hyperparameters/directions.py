"""Which parameters act alike, so that `method: auto` can move them together.

A run's result is noisy, and one parameter often changes it by less than the noise. Several that
pull the same way change it by more, so one run can tell whether that way is good.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Directions(NamedTuple):
    """For each way to change a config, how far each parameter rises or falls with it."""

    updates: Mapping[str, float]
    """More learning from the same env steps."""
    rate: Mapping[str, float]
    """A larger change with each update."""
    horizon: Mapping[str, float]
    """Credit for rewards that come later."""


ON_POLICY = Directions(
    updates={"num_epochs": 1, "train_batch_size": -1, "minibatch_size": -1},
    rate={"lr": 1, "aux_lr": 1, "clip_param": 0.5},
    horizon={"gamma": 1, "lambda_": 0.7},
)
# Here a batch is drawn from the buffer, so a larger one replays each step more often.
FROM_REPLAY = Directions(
    updates={"gradient_steps": 1, "train_batch_size": 1, "train_frequency": -1},
    rate={"lr": 1, "actor_lr": 1, "critic_lr": 1, "tau": 0.7, "target_network_update_freq": -0.5},
    horizon={"gamma": 1, "n_step": 0.7},
)
