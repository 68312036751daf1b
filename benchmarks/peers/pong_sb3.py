"""PPO on Pong in Stable-Baselines3, with its own Atari wrappers. Usage: pong_sb3.py SPEC.json.

The last line printed is the steps a second after the first iteration.
"""

import json
import sys
import time
from pathlib import Path

import ale_py  # noqa: F401 - registers the games
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.vec_env import VecFrameStack

spec = json.loads(Path(sys.argv[1]).read_text())
params = spec["params"]
batch, envs = params["train_batch_size"], params["num_envs_per_env_runner"]
model = PPO(
    "CnnPolicy",
    VecFrameStack(make_atari_env("PongNoFrameskip-v4", envs, seed=1), 4),
    learning_rate=params["lr"],
    n_steps=batch // envs,
    batch_size=params["minibatch_size"],
    n_epochs=params["num_epochs"],
    clip_range=params["clip_param"],
    ent_coef=params["entropy_coeff"],
    vf_coef=1,
    max_grad_norm=params["grad_clip"],
    device="cpu",
)
model.learn(batch)
began, steps = time.perf_counter(), batch * (spec["stop"]["iterations"] - 1)
model.learn(steps, reset_num_timesteps=False)
print(steps / (time.perf_counter() - began))
