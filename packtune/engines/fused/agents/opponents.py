"""The fixed opponent against which a self-play run is scored."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from packtune.envs.spaces.actions import axes_of, choices_of
from packtune.envs.spaces.facts import Spaces
from packtune.search_spaces.configs import Run


class Opponent(Protocol):
    """Plays any agent of an env. It keeps nothing between calls, so all runs can share it."""

    memory_size: int

    def act(
        self, agent: int, observation: np.ndarray, mask: np.ndarray, memory: np.ndarray, seed: int
    ) -> np.ndarray:
        """The flat action of the agent at this place, from its flat observation and mask.

        `memory` [memory_size] is all 0 as the agent's life begins, and changes in place. Any chance
        must come from `seed`. Raises EnvFailure where the user's code fails.
        """


class RandomOpponent:
    """Takes each legal action equally often."""

    memory_size = 0

    def __init__(self, spaces: Sequence[Spaces]) -> None:
        self._choices = [choices_of(actions) for _, actions in spaces]
        self._axes = [axes_of(actions) for _, actions in spaces]

    def act(
        self, agent: int, observation: np.ndarray, mask: np.ndarray, memory: np.ndarray, seed: int
    ) -> np.ndarray:
        generator, choices, axes = (
            np.random.default_rng(seed),
            self._choices[agent],
            self._axes[agent],
        )
        scores = np.split(generator.random(len(mask)) + mask, np.cumsum(choices, dtype=int))[:-1]
        drawn = axes.centre + axes.radius * generator.uniform(-1, 1, len(axes.centre))
        return np.array([*map(np.argmax, scores), *drawn.clip(axes.low, axes.high)], np.float32)


def fixed_opponent(run: Run, spaces: Sequence[Spaces]) -> Opponent:
    """The `opponent` of a run's `self_play`. `spaces` are those of the env's agents."""
    return RandomOpponent(spaces)
