"""PPO on Pong in RLlib, with its own Atari wrappers. Usage: pong_rllib.py SPEC.json.

The last line printed is the steps a second after the first iteration.
"""

import json
import sys
import time
from pathlib import Path

import gymnasium as gym

from packtune.cluster.embedded.start import private_start

spec = json.loads(Path(sys.argv[1]).read_text())
params = spec["params"]
# The Nature CNN: a last convolution over the whole map is its shared dense layer.
FILTERS = [[*layer, "valid"] for layer in ([32, 8, 4], [64, 4, 2], [64, 3, 1], [512, 7, 1])]

with private_start():
    import ray
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env.wrappers.atari_wrappers import wrap_atari_for_new_api_stack

    def pong(config):
        game = gym.make("ale_py:ALE/Pong-v5", frameskip=1, repeat_action_probability=0)
        return wrap_atari_for_new_api_stack(game, dim=84, framestack=4)

    ray.init(address="local", include_dashboard=False)
    ray.tune.register_env("pong", pong)
    same = "lr minibatch_size num_epochs clip_param entropy_coeff grad_clip use_kl_loss lambda_"
    algorithm = (
        PPOConfig()
        .environment("pong")
        .env_runners(num_env_runners=0, num_envs_per_env_runner=params["num_envs_per_env_runner"])
        .training(
            train_batch_size_per_learner=params["train_batch_size"],
            **{name: params[name] for name in same.split()},
        )
        .rl_module(model_config={"conv_filters": FILTERS, "vf_share_layers": True})
        .build_algo()
    )
    first = algorithm.train()["num_env_steps_sampled_lifetime"]
    began = time.perf_counter()
    for _ in range(spec["stop"]["iterations"] - 1):
        last = algorithm.train()["num_env_steps_sampled_lifetime"]
    seconds = time.perf_counter() - began
    ray.shutdown()
print((last - first) / seconds)
