"""An env and a wrapper that need a secret, and are as careless with it as real ones are."""

import gymnasium as gym
from gymnasium.envs.classic_control import CartPoleEnv


class Licensed(CartPoleEnv):
    def __init__(self, api_token, fails_at=0):
        super().__init__()
        if not api_token.startswith("made"):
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
        assert "made" in url
        self.url = url


def config():
    from ray.rllib.algorithms.ppo import PPOConfig

    return (
        PPOConfig()
        .environment(ForRLlib)
        .env_runners(num_env_runners=0)
        .training(train_batch_size_per_learner=64, minibatch_size=64, num_epochs=1)
        .rl_module(model_config={"fcnet_hiddens": [8]})
    )


class ForRLlib(Licensed):
    def __init__(self, config):
        super().__init__(config["api_token"])
