"""The env of docs/index.md."""

import gymnasium as gym
import numpy as np


class Dock(gym.Env):
    """Steer a boat to position 0 and hold it there. The actions push left, coast and push right."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, drag=0.05):
        self.drag = drag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.speed, self.clock = self.np_random.uniform(-1, 1), 0.0, 0
        return np.float32([self.position, self.speed]), {}

    def step(self, action):
        self.speed += 0.2 * (action - 1) - self.drag * self.speed
        self.position += 0.1 * self.speed
        self.clock += 1
        observation = np.float32([self.position, self.speed])
        info = {"is_success": abs(self.position) < 0.02}
        return observation, -abs(self.position), False, self.clock == 50, info
