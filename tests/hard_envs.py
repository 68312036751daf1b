"""Envs on which `preset: fast` fails."""

import gymnasium as gym
import numpy as np


class Patience(gym.Env):
    """An investment costs half its square, and pays a thousandth of itself at every later step.

    An agent invests 0.001 / (1 - gamma). Over an episode 1 is best, which takes `gamma` 0.999 and
    returns about 1,000. At 0.99 it returns a fifth of that.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,), np.float32)
    action_space = gym.spaces.Box(-2, 2, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        self.capital, self.age = 0.0, 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        invested = float(action[0])
        reward = self.capital / 1000 - invested**2 / 2
        self.capital, self.age = self.capital + invested, self.age + 1
        return np.array([self.capital], np.float32), reward, False, self.age == 2000, {}


class Precision(gym.Env):
    """The action must follow a number that is seen 400 times over.

    All weights of a unit then move as one, so an update at the usual rate overshoots.
    """

    observation_space = gym.spaces.Box(-1, 1, (400,), np.float32)
    action_space = gym.spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = np.full(400, self.np_random.uniform(-1, 1), np.float32)
        return self.seen, {}

    def step(self, action):
        return self.seen, -100 * abs(float(action[0] - self.seen[0] / 2)), True, False, {}
