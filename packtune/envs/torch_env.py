"""The base class of envs that are written in torch and stepped as a batch."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

import gymnasium as gym

if TYPE_CHECKING:
    from torch import Tensor


class TorchEnv(ABC):
    """An env as pure functions of a batch of states, one row for each env.

    The caller keeps the states, counts steps, resets finished rows and draws the noise, so a
    subclass holds nothing that changes, and rows must not affect each other. Tensors arrive on
    the granted device: make new ones with `like` functions or on `state.device`.

    The constructor receives the spec's `env_config` as keyword arguments.
    """

    observation_space: gym.spaces.Box
    action_space: gym.spaces.Box | gym.spaces.Discrete
    noise_size: int = 1
    """How many numbers, uniform in [0, 1), each row gets at each call."""
    max_episode_steps: int | None = None
    needs_gpu: bool = False
    """Refuse to be built in a process that holds no GPU share."""
    torch_calls: int = 50
    """About how many tensor operations `step`, `reset` and `observe` take, for time estimates."""

    @abstractmethod
    def reset(self, noise: Tensor) -> Tensor:
        """Returns the start states [B, S] of new episodes, made from noise [B, noise_size]."""

    @abstractmethod
    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Take one step. Returns next states [B, S], rewards [B] and a bool `terminated` [B].

        `action` is [B] int64 for a Discrete space and [B, A] within the bounds for a Box.
        """

    def observe(self, state: Tensor) -> Tensor:
        """Returns the observations [B, ...] of states [B, S]: by default the states themselves."""
        return state
