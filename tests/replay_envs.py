"""Envs whose every transition is known."""

import gymnasium as gym
import numpy as np


class Counts(gym.Env):
    """Counts from 0 until it is truncated at 3, and then from 10 until it terminates at 12."""

    observation_space, action_space = gym.spaces.Box(0, 12, (1,)), gym.spaces.Discrete(2)
    count = 12

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = 10 if self.count == 3 else 0
        return np.float32([self.count]), {}

    def step(self, action):
        self.count += 1
        return np.float32([self.count]), 1.0, self.count == 12, self.count == 3, {}


def counters(num_envs, mode):
    return gym.vector.SyncVectorEnv([Counts] * num_envs, autoreset_mode=mode)
