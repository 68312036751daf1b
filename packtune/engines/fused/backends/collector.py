"""The contract of a back end that explores, and fills replay buffers, with no rollout between."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from packtune.engines.fused.members import Member
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Replay
from packtune.envs.spaces.actions import Axes
from packtune.envs.stepping.run_envs import StepArrays


class CollectorInputs(NamedTuple):
    """`weights` and `latest` change in place. `replay` has room for the whole iteration."""

    members: Sequence[Member]
    weights: Tensor
    latest: StepArrays
    done: Tensor  # [runs, envs], as the iteration begins
    replay: Replay
    numbers: Numbers
    clip_rewards: bool
    axes: Axes


class Collector(Protocol):
    """Serves one iteration, and stores one-step transitions."""

    env_actions: np.ndarray

    def begin_round(self, noise: Tensor) -> None:
        """`noise` is from the algorithm's `draw_noise`."""

    def explore(self, step: int) -> None:
        """Fill `env_actions` for this step of the round."""

    def store(self) -> None:
        """Call this once the envs have taken those actions."""

    def end_round(self) -> None:
        """Bring each member's `stored` up to date."""
