"""Gymnasium's classic-control tasks as batched torch envs, in float32.

Importing this registers their ids with Gymnasium.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import gymnasium as gym
import numpy as np

from packtune.envs.torch_env import TorchEnv

if TYPE_CHECKING:
    from torch import Tensor

GRAVITY, CART_MASS, POLE_MASS, HALF_POLE, FORCE, STEP_SECONDS = 9.8, 1.0, 0.1, 0.5, 10.0, 0.02
MAX_POSITION, MAX_ANGLE = 2.4, math.radians(12)


class TorchCartPole(TorchEnv):
    """Gymnasium's CartPole-v1 (Barto, Sutton and Anderson 1983).

    A state is position, velocity, angle and angular velocity.
    """

    noise_size = 4
    max_episode_steps = 500

    def __init__(self) -> None:
        bound = np.array([2 * MAX_POSITION, np.inf, 2 * MAX_ANGLE, np.inf], np.float32)
        self.observation_space = gym.spaces.Box(-bound, bound)
        self.action_space = gym.spaces.Discrete(2)

    def reset(self, noise: Tensor) -> Tensor:
        return noise * 0.1 - 0.05

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        _, velocity, angle, spin = state.unbind(1)
        sin, cos = _sin_cos(angle)
        mass, moment = CART_MASS + POLE_MASS, POLE_MASS * HALF_POLE
        push = ((2 * action - 1).to(state.dtype) * FORCE + moment * spin * spin * sin) / mass
        lever = HALF_POLE * (4 / 3 - POLE_MASS / mass * cos * cos)
        spin_rate = (GRAVITY * sin - cos * push) / lever
        acceleration = push - moment / mass * spin_rate * cos
        state = state + STEP_SECONDS * _columns(velocity, acceleration, spin, spin_rate)
        fallen = (state[:, 0].abs() > MAX_POSITION) | (state[:, 2].abs() > MAX_ANGLE)
        return state, velocity.new_ones(len(state)), fallen


class GpuCartPole(TorchCartPole):
    """A CartPole that can be built only in a process that holds a GPU share."""

    needs_gpu = True


def _sin_cos(angle: Tensor) -> tuple[Tensor, Tensor]:
    """The sine and cosine, rounded the same wherever a row lies in the batch.

    That takes a contiguous copy: in a strided tensor, rounding depends on the position.
    """
    angle = angle.contiguous()
    return angle.sin(), angle.cos()


def _columns(*columns: Tensor) -> Tensor:
    import torch  # Here, so that `plan` can read the spaces without it.

    return torch.stack(columns, dim=1)


def _wrapped(angle: Tensor) -> Tensor:
    """The same angle within [-pi, pi]."""
    return angle - math.tau * (angle / math.tau).round()


class TorchPendulum(TorchEnv):
    """Gymnasium's Pendulum-v1: a rod of 1 m and 1 kg, with g = 10.

    A state is angle and angular velocity.
    """

    observation_space = gym.spaces.Box(
        -np.array([1, 1, 8], np.float32), np.array([1, 1, 8], np.float32)
    )
    action_space = gym.spaces.Box(-2, 2, (1,))
    noise_size = 2
    max_episode_steps = 200
    torch_calls = 75

    def reset(self, noise: Tensor) -> Tensor:
        return _columns((2 * noise[:, 0] - 1) * math.pi, 2 * noise[:, 1] - 1)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        (angle, spin), torque = state.unbind(1), action[:, 0].clamp(-2, 2)
        cost = angle * angle + 0.1 * spin * spin + 0.001 * torque * torque
        spin = (spin + 0.05 * (15 * _sin_cos(angle)[0] + 3 * torque)).clamp(-8, 8)
        # The task never terminates: a cost is never negative, so `cost < 0` is all false.
        return _columns(_wrapped(angle + 0.05 * spin), spin), -cost, cost < 0

    def observe(self, state: Tensor) -> Tensor:
        sin, cos = _sin_cos(state[:, 0])
        return _columns(cos, sin, state[:, 1])


class TorchAcrobot(TorchEnv):
    """Gymnasium's Acrobot-v1, by Sutton and Barto's equations.

    A state is two angles and their velocities. The links are of 1 m and 1 kg, each with its mass at
    its middle and a moment of inertia of 1.
    """

    _BOUND = np.array([1, 1, 1, 1, 4 * math.pi, 9 * math.pi], np.float32)
    observation_space = gym.spaces.Box(-_BOUND, _BOUND)
    action_space = gym.spaces.Discrete(3)
    noise_size = 4
    max_episode_steps = 500
    torch_calls = 250

    def reset(self, noise: Tensor) -> Tensor:
        return noise * 0.2 - 0.1

    def _rates(self, state: Tensor, torque: Tensor) -> Tensor:
        first, second, spin1, spin2 = state.unbind(1)
        sin, cos = _sin_cos(second)
        inertia, coupling = 3.5 + cos, 1.25 + 0.5 * cos
        weight2 = 0.5 * GRAVITY * _sin_cos(first + second)[0]
        weight1 = 1.5 * GRAVITY * _sin_cos(first)[0] + weight2
        load = weight1 - sin * spin2 * (0.5 * spin2 + spin1)
        drive = torque + coupling / inertia * load - 0.5 * sin * spin1 * spin1 - weight2
        rate2 = drive / (1.25 - coupling * coupling / inertia)
        return _columns(spin1, spin2, -(coupling * rate2 + load) / inertia, rate2)

    def step(self, state: Tensor, action: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One Runge-Kutta step of 0.2 s."""
        torque = (action - 1).to(state.dtype)
        slopes = [self._rates(state, torque)]
        for reach in (0.1, 0.1, 0.2):
            slopes.append(self._rates(state + reach * slopes[-1], torque))
        mean = (slopes[0] + 2 * (slopes[1] + slopes[2]) + slopes[3]) / 6
        first, second, spin1, spin2 = (state + 0.2 * mean).unbind(1)
        spins = spin1.clamp(-4 * math.pi, 4 * math.pi), spin2.clamp(-9 * math.pi, 9 * math.pi)
        above_the_bar = -_sin_cos(first)[1] - _sin_cos(first + second)[1] > 1
        state = _columns(_wrapped(first), _wrapped(second), *spins)
        return state, above_the_bar.to(state.dtype) - 1, above_the_bar

    def observe(self, state: Tensor) -> Tensor:
        (sin1, cos1), (sin2, cos2) = _sin_cos(state[:, 0]), _sin_cos(state[:, 1])
        return _columns(cos1, sin1, cos2, sin2, state[:, 2], state[:, 3])


ENV_CLASSES: dict[str, type[TorchEnv]] = {
    "packtune/GpuCartPole-v0": GpuCartPole,
    "packtune/CartPole-v1": TorchCartPole,
    "packtune/Pendulum-v1": TorchPendulum,
    "packtune/Acrobot-v1": TorchAcrobot,
}

for _id in ENV_CLASSES:
    gym.register(
        _id,
        entry_point="packtune.envs.stepping.torch_batch:make_single",
        vector_entry_point="packtune.envs.stepping.torch_batch:make_vector",
        kwargs={"env_id": _id},
    )
