"""The user's side of the envs in tests/data/pickled-envs. Those pickles name this module."""

import gymnasium as gym
import numpy as np


class KeepsItsConfig(gym.Env):
    """Written as for RLlib. Its observation shows what it reads from the config that it kept."""

    observation_space, action_space = gym.spaces.Box(0, 99, (3,)), gym.spaces.Discrete(2)

    def __init__(self, config):
        self.config, self.place = config, 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {}

    def step(self, action):
        self.place += action * self.config["stride"]
        seen = [self.place, self.config["stride"], self.config.vector_index]
        return np.float32(seen), 1.0, False, False, {}


def torch_single():
    return gym.make("packtune/CartPole-v1")


def torch_vector(num_envs):
    return gym.make_vec("packtune/Acrobot-v1", num_envs)


def play(env, steps=3):
    """The sums of the observations and of the rewards of the next steps."""
    action = np.ones(env.num_envs, int) if hasattr(env, "num_envs") else 1
    played = [env.step(action)[:2] for _ in range(steps)]
    return [float(np.sum(part, dtype=float)) for step in played for part in step]
