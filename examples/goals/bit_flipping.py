"""The bit-flipping task of Andrychowicz et al. (2017), as a Gymnasium goal env."""

import gymnasium as gym
import numpy as np


class BitFlipping(gym.Env):
    """Each action flips one bit. A step costs 1 until the bits match the goal, which ends it.

    With 15 bits, random play matches a goal about once in 2,500 episodes.
    """

    def __init__(self, bits=15):
        self.bits = bits
        self.action_space = gym.spaces.Discrete(bits)
        keys = "observation", "achieved_goal", "desired_goal"
        self.observation_space = gym.spaces.Dict(
            {key: gym.spaces.MultiBinary(bits) for key in keys}
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.clock = 0
        return self.observe(), {}

    def observe(self):
        state, goal = self.state.copy(), self.goal.copy()
        return {"observation": state, "achieved_goal": state, "desired_goal": goal}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1) - 1.0

    def step(self, action):
        self.state[action] ^= 1
        self.clock += 1
        reward = self.compute_reward(self.state, self.goal, {})
        is_success = bool(reward == 0)
        is_out_of_time = self.clock == self.bits
        return self.observe(), reward, is_success, is_out_of_time, {"is_success": is_success}
