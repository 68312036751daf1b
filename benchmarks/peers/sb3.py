"""A spec's sweep in Stable-Baselines3, with a process on each core.

Usage: sb3.py SPEC.json. The last line printed is JSON, with an entry for each run.
"""

import json
import multiprocessing
import os
import sys
import time
from pathlib import Path

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env

spec = json.loads(Path(sys.argv[1]).read_text())
params = spec["params"]


def train(lr: float, seed: int) -> dict:
    torch.set_num_threads(1)
    envs = params["num_envs_per_env_runner"]
    model = PPO(
        "MlpPolicy",
        make_vec_env(spec["env"], envs, seed=1000 * seed),
        learning_rate=lr,
        n_steps=params["train_batch_size"] // envs,
        batch_size=params["minibatch_size"],
        n_epochs=params["num_epochs"],
        vf_coef=params["vf_loss_coeff"],
        gae_lambda=1,
        clip_range=0.3,
        policy_kwargs={"net_arch": params["fcnet_hiddens"]},
        device="cpu",
        seed=1000 * seed,
    )
    began = time.perf_counter()
    model.learn(spec["stop"]["steps"])
    seconds, returns = time.perf_counter() - began, [each["r"] for each in model.ep_info_buffer]
    score = sum(returns) / len(returns)
    return {"lr": lr, "score": score, "steps": model.num_timesteps, "core_seconds": seconds}


if __name__ == "__main__":
    runs = [(lr, seed) for lr in params["lr"]["grid"] for seed in spec["seeds"]]
    with multiprocessing.get_context("fork").Pool(len(os.sched_getaffinity(0))) as pool:
        print(json.dumps(pool.starmap(train, runs, chunksize=1)))
