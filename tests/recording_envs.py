"""An env with a choice of spaces, which keeps what it showed and the actions that it was given."""

import copy

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

_LOW = np.float32([[10, -3], [0, -0.5]])
OBSERVATIONS = {
    "vector": Box(-4, 4, (3,)),
    "far": Box(990, 1010, (3,)),
    "dict": Dict(
        speed=Box(-4, 4, (2, 2), np.float64), gear=Discrete(3, start=1), on=MultiBinary(2)
    ),
    "image": Box(0, 255, (36, 36, 3), np.uint8),
    "planes": Box(0, 255, (2, 8, 8), np.uint8),
}
ACTIONS = {
    "discrete": Discrete(5, start=-2),
    "box": Box(_LOW, _LOW + np.float32([[10, 1], [4, 1]])),
    "narrow": Box(np.float32([-0.3, 0.1]), np.float32([0.3, 3])),
    "half_open": Box(np.float32([0, -np.inf]), np.float32([np.inf, np.inf])),
    "scalar": Box(2, 6, (), np.float64),
    "buttons": MultiDiscrete([3, 4]),
    "tuple": Tuple([Discrete(3), Box(10, 20, (2,))]),
    "dict": Dict(turn=Box(10, 20, (2,)), gear=Discrete(3)),
}


def numbers(value):
    """An action or observation of any space as one vector."""
    if isinstance(value, dict):
        value = tuple(value[key] for key in sorted(value))
    if isinstance(value, tuple):
        return np.concatenate([numbers(each) for each in value])
    return np.ravel(value).astype(float)


class Recording(gym.Env):
    """Shows random observations, and rewards actions that follow their first number.

    `steps` holds each observation with the action that answered it, for all envs of the process.
    """

    steps: list = []  # noqa: RUF012

    def __init__(self, sees="vector", does="discrete", length=7):
        self.observation_space = copy.deepcopy(OBSERVATIONS[sees])
        self.action_space, self.length = ACTIONS[does], length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        self.clock = 0
        return self._show(), {}

    def _show(self):
        self.shown = self.observation_space.sample()
        if np.ndim(self.shown) == 3:
            # Mere noise looks the same to a CNN every time.
            self.shown = (self.shown * self.np_random.random() ** 2).astype(np.uint8)
        return self.shown

    def step(self, action):
        Recording.steps.append((self.shown, copy.deepcopy(action)))
        reward = 3 * np.cos(numbers(self.shown)[0] - numbers(action).sum())
        self.clock += 1
        return self._show(), reward, self.clock == self.length, False, {}
