"""Small envs for env_speed.py, whose own cost is low and known."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Prizes(gym.Env):
    """Twelve options with a prize each: as one choice, as one with a mask, or as three of four."""

    observation_space = spaces.Box(0, 1, (12,))

    def __init__(self, actions="discrete", seconds=0.0):
        several = actions == "multidiscrete"
        self.action_space = spaces.MultiDiscrete([4, 4, 4]) if several else spaces.Discrete(12)
        self.several, self.seconds = several, seconds

    def seen(self):
        self.prizes = self.np_random.random(12, np.float32)
        return self.prizes, {"action_mask": self.prizes < 0.8}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.age = 0
        return self.seen()

    def step(self, action):
        if self.seconds:
            time.sleep(self.seconds)
        self.age += 1
        reward = float(self.prizes[action[0] if self.several else action])
        observation, info = self.seen()
        return observation, reward, self.age == 50, False, info
