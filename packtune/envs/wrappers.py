"""Looks beneath an env's wrappers: for its layers, and for its raw rewards.

The policy learns from the rewards of the outermost wrapper, which may normalise or clip them. The
score counts the raw ones, which a `RewardTap` reads further in. Checkpoints hold taps, so moving
them needs a line in store/migrations.py.
"""

import sys
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import wrappers
from gymnasium.vector import VectorEnv, VectorRewardWrapper, VectorWrapper

from packtune.errors import place_of_definition

_CHANGING = (
    gym.RewardWrapper,
    VectorRewardWrapper,
    wrappers.NormalizeReward,
    wrappers.vector.NormalizeReward,
)
# By name, to cover Gymnasium's two and Stable-Baselines3's. The score is what they see.
_RECORDING = ("RecordEpisodeStatistics", "Monitor")
_NOT_THE_USERS = "gymnasium.", "pettingzoo.", "packtune."


def pettingzoo_classes() -> tuple[type, ...]:
    """PettingZoo's two classes of env. No env can be of them unless it has been imported."""
    library = sys.modules.get("pettingzoo.utils.env")
    return (library.AECEnv, library.ParallelEnv) if library else ()


def layers_of(env: Any) -> list[Any]:
    """An env's wrappers from the outside in, and then the env itself."""
    layers = [env]
    while isinstance(layers[-1], gym.Wrapper | gym.vector.VectorWrapper):
        layers.append(layers[-1].env)
    while isinstance(layers[-1], classes := pettingzoo_classes()):
        own = vars(layers[-1])
        if not isinstance(inner := own.get("aec_env", own.get("env")), classes):
            break
        layers.append(inner)
    return layers


def place_of_method(env: Any, name: str) -> str:
    """The file and line of the `reset` or `step` to blame: the outermost that the user wrote."""
    *wrappers, base = layers_of(env)
    methods = (getattr(type(layer), name) for layer in wrappers)
    own = (each for each in methods if not each.__module__.startswith(_NOT_THE_USERS))
    return place_of_definition(next(own, getattr(type(base), name)))


class RewardTap(gym.Wrapper[Any, Any, Any, Any]):
    """Sums the raw rewards in `total`, since an outer wrapper may take several steps for one."""

    total: Any = 0.0

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        self.total += np.asarray(result[1], float).item()
        return result


class VectorRewardTap(VectorWrapper):
    """A `RewardTap` for a vector env."""

    total: Any = 0.0

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.total = self.total + np.ravel(result[1]).astype(float)
        return result


def _marks_raw_rewards(layer: Any) -> bool:
    return isinstance(layer, _CHANGING) or type(layer).__name__ in _RECORDING


def reward_marks(env: Any) -> list[Any]:
    """The wrappers that change or record an env's rewards, from the outside in."""
    return [layer for layer in layers_of(env)[:-1] if _marks_raw_rewards(layer)]


def has_reward_wrappers(env: Any) -> bool:
    """Whether the rewards that come out of the env may differ from its raw ones."""
    return bool(reward_marks(env))


def reward_tap(env: Any) -> RewardTap | VectorRewardTap | None:
    """The tap beneath the innermost wrapper that changes or records rewards. Inserts it if new."""
    if not (marked := reward_marks(env)):
        return None
    inner = marked[-1].env
    if not isinstance(inner, RewardTap | VectorRewardTap):
        marked[-1].env = (VectorRewardTap if isinstance(inner, VectorEnv) else RewardTap)(inner)
    return marked[-1].env
