"""A plain Gymnasium env that computes with JAX inside, from its import on."""

import gymnasium as gym
import jax.numpy as jnp
import numpy as np

DRIFT = jnp.array([0.5, -0.25])


class InnerJax(gym.Env):
    observation_space = gym.spaces.Box(-100, 100, (2,), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, limit=10):
        self.limit = limit

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.steps = np.zeros(2, np.float32), 0
        return self.place, {}

    def step(self, action):
        self.place, self.steps = np.array(self.place + DRIFT * int(action)), self.steps + 1
        return self.place, float(action), False, self.steps == self.limit, {}
