"""Finds an env's own rewards beneath the wrappers that normalise or clip them.

The policy learns from what the outermost wrapper gives. The score counts the raw rewards.
Checkpoints name the two wrappers below, so they must not move.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from packtune.envs.layers import layers_of

_CHANGING = (
    gym.RewardWrapper,
    VectorRewardWrapper,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeReward,
)
# By name, to cover Gymnasium's two and Stable-Baselines3's. They mark where the score is meant.
_RECORDING = ("RecordEpisodeStatistics", "Monitor")


class RewardTap(gym.Wrapper[Any, Any, Any, Any]):
    """Adds up the rewards that pass, since a wrapper above it may take several steps for one."""

    total: Any = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += np.asarray(result[1], float).item()
        return result


class VectorRewardTap(VectorWrapper):
    total: Any = 0.0

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.total = self.total + np.ravel(result[1]).astype(float)
        return result


def _marks_raw_rewards(layer: Any) -> bool:
    return isinstance(layer, _CHANGING) or type(layer).__name__ in _RECORDING


def has_reward_wrappers(env: Any) -> bool:
    """Whether the rewards that come out of the env may differ from its raw ones."""
    return any(map(_marks_raw_rewards, layers_of(env)[:-1]))


def reward_tap(env: Any) -> RewardTap | VectorRewardTap | None:
    """The tap beneath the innermost wrapper that changes or records rewards. Inserts it if new."""
    marked = [layer for layer in layers_of(env)[:-1] if _marks_raw_rewards(layer)]
    if not marked:
        return None
    inner = marked[-1].env
    if not isinstance(inner, RewardTap | VectorRewardTap):
        marked[-1].env = (VectorRewardTap if isinstance(inner, VectorEnv) else RewardTap)(inner)
    return marked[-1].env
