"""Chooses the kind of replay for a stack."""

from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.replay.buffers import Replay, Transitions
from packtune.engines.fused.replay.hindsight import HindsightReplay
from packtune.hyperparameters.groups.off_policy import ReplayParams


def replay_for(params: ReplayParams, setup: StackSetup, blank: Transitions) -> Replay:
    """`blank` is as for `Replay`."""
    if params.her:
        return HindsightReplay(params, setup, blank)
    return Replay(params.replay_capacity, blank)
