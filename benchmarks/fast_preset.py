"""Searches for the settings of `preset: fast`, or tests them on other envs.

`search` trains the same random configs on four envs, and ranks them by the seconds in which a run
reaches a target. `test` races the preset against Stable-Baselines3's defaults on four others.
"""

import argparse
import multiprocessing
import tempfile
import time

import numpy as np
import pandas as pd
import torch
from timing import machine, print_table

import packtune

# Each env's target, and the steps within which to reach it.
SEARCHED_ON = {
    "CartPole-v1": (450, 150_000),
    "Pendulum-v1": (-250, 200_000),
    "LunarLander-v3": (100, 250_000),
    "InvertedDoublePendulum-v5": (3000, 120_000),
}
SPACE = {
    "lr": {"choice": [5e-4, 1e-3, 2e-3, 4e-3]},
    "gamma": {"choice": [0.98, 0.99]},
    "lambda_": {"choice": [0.9, 0.95]},
    "num_envs_per_env_runner": {"choice": [8, 16]},
    "train_batch_size": {"choice": [512, 1024, 2048]},
    "minibatch_size": {"choice": [64, 128, 256]},
    "num_epochs": {"choice": [5, 10]},
}
TESTED_ON = ("Acrobot-v1", "Reacher-v5", "Hopper-v5", "HalfCheetah-v5")
SEEDS, THEIR_STEPS = 3, 100_000


def sweep(spec: dict) -> pd.DataFrame:
    with tempfile.TemporaryDirectory() as out:
        return packtune.run(spec | {"preset": "fast", "seeds": SEEDS, "loggers": []}, out).runs


def search(samples: int) -> None:
    """A run's seconds count double where it misses the target."""
    seconds = {}
    for env, (target, steps) in SEARCHED_ON.items():
        spec = {"env": env, "params": SPACE, "search": {"method": "random", "samples": samples}}
        stop = {"reward": target, "steps": steps, "window": 30}
        runs = sweep(spec | {"stop": stop, "packing": {"max_stack": 1}})
        runs["cost"] = runs["seconds"] * np.where(runs["score"] >= target, 1, 2)
        seconds[env] = runs.groupby(list(SPACE))["cost"].mean()
    table = pd.DataFrame(seconds)
    table["x the best"] = np.exp(np.log(table / table.min()).mean(axis=1))
    print(table.sort_values("x the best").round(2).to_string())
    for name in SPACE:
        print(name, np.exp(np.log(table["x the best"]).groupby(name).mean()).round(2).to_dict())


def theirs(env: str, seed: int) -> tuple[float, float]:
    """The mean of the last 100 episodes, and the seconds of training."""
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    model, began = PPO("MlpPolicy", env, seed=seed, device="cpu"), time.perf_counter()
    model.learn(THEIR_STEPS)
    return np.mean([each["r"] for each in model.ep_info_buffer]), time.perf_counter() - began


def test() -> None:
    """Each run of either has a core to itself, and is not stacked."""
    with multiprocessing.get_context("spawn").Pool() as pool:
        found = pool.starmap(theirs, [(e, s) for e in TESTED_ON for s in range(SEEDS)], chunksize=1)
    rows = []
    for env, (score, seconds) in zip(
        TESTED_ON, np.reshape(found, (-1, SEEDS, 2)).mean(1), strict=True
    ):
        stop = {"reward": float(score), "seconds": float(seconds)}
        runs = sweep({"env": env, "stop": stop, "packing": {"max_stack": 1}})
        ours, reached = runs["seconds"].mean(), (runs["score"] >= score).sum()
        figures = f"{score:,.1f}", f"{seconds:.0f}", f"{ours:.1f}", f"{ours / seconds:.2f}"
        rows.append([env, *figures, f"{runs['steps'].mean():,.0f}", f"{reached} of {SEEDS}"])
    print_table(
        ["env", "SB3's score", "its seconds", "ours", "share", "our steps", "reached"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["search", "test"])
    parser.add_argument("--samples", type=int, default=24)
    options = parser.parse_args()
    print(machine())
    search(options.samples) if options.what == "search" else test()


if __name__ == "__main__":
    main()
