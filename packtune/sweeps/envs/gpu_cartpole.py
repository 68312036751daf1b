"""`packtune/GpuCartPole-v0`: the cart-pole of Barto, Sutton and Anderson (1983) in torch."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from packtune.sweeps.envs.torch_env import TorchEnv

if TYPE_CHECKING:
    from torch import Tensor

GRAVITY, CART_MASS, POLE_MASS, HALF_POLE, FORCE, STEP_SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)


class TorchCartPole(TorchEnv):
    """A state is position, velocity, angle and angular velocity, as in CartPole-v1."""

    noise_size = 4
    max_episode_steps = 500

    def __init__(self) -> None:
        bound = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        self.observation_space = gym.spaces.Box(-bound, bound)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, noise: Tensor) -> Tensor:
        return noise * 0.1 - 0.05

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        import torch  # Here, so that `plan` can read the spaces without it.

        _, velocity, angle, spin = state.unbind(1)
        sin, cos = angle.contiguous().sin(), angle.contiguous().cos()
        mass, moment = CART_MASS + POLE_MASS, POLE_MASS * HALF_POLE
        push = ((2 * action - 1).to(state.dtype) * FORCE + moment * spin * spin * sin) / mass
        lever = HALF_POLE * (4 / 3 - POLE_MASS / mass * cos * cos)
        spin_rate = (GRAVITY * sin - cos * push) / lever
        acceleration = push - moment / mass * spin_rate * cos
        state = state + STEP_SECONDS * torch.stack([velocity, acceleration, spin, spin_rate], 1)
        fallen = (state[:, 0].abs() > MAX_POSITION) | (state[:, 2].abs() > MAX_ANGLE)
        return state, torch.ones_like(velocity), fallen


class GpuCartPole(TorchCartPole):
    needs_gpu = True
