"""An env and a wrapper that need a secret, and are as careless with it as real ones are."""

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class Licensed(CartPoleEnv):
    def __init__(self, api_token, fails_at=0):
        super().__init__()
        if not api_token.startswith("made-up-"):
            raise PermissionError("the token is wrong")
        print("logged in with", api_token)
        self.token, self.steps_left = api_token, fails_at

    def step(self, action):
        self.steps_left -= 1
        if not self.steps_left:
            raise ConnectionError(f"{self.token} has expired")
        return super().step(action)


class Reporting(gym.Wrapper):
    def __init__(self, env, url):
        super().__init__(env)
        assert "made-up-" in url
        self.url = url
