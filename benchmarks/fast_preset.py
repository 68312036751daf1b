"""Searches for the settings of `preset: fast`, or tests them on other envs.

`search` trains the same random configs on some envs, and ranks them by the seconds in which a run
reaches a target. `test` races the preset against Stable-Baselines3's defaults on others. For DQN,
SAC and TD3 those defaults run on packtune, as `preset: sb3`, which is several times quicker.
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
from packtune.cluster.embedded.start import embedded_ray
from packtune.resources.machines.nodes import this_machine

# Each env's target, and the steps within which to reach it.
_BOXES = {"Pendulum-v1": (-250, 30_000), "InvertedDoublePendulum-v5": (2000, 50_000)}
SEARCHED_ON = {
    "PPO": {
        "CartPole-v1": (450, 150_000),
        "Pendulum-v1": (-250, 200_000),
        "LunarLander-v3": (100, 250_000),
        "InvertedDoublePendulum-v5": (3000, 120_000),
    },
    "DQN": {"CartPole-v1": (300, 100_000), "LunarLander-v3": (50, 150_000)},
    "SAC": _BOXES,
    "TD3": _BOXES,
}
_TWIN_SPACE = {
    "actor_lr": {"choice": [1e-3, 3e-3]},
    "critic_lr": {"choice": [1e-3, 3e-3]},
    "tau": {"choice": [0.01, 0.04]},
    "fcnet_hiddens": {"choice": [[64, 64], [128, 128]]},
    "train_batch_size": {"choice": [64, 128]},
    "num_envs_per_env_runner": {"choice": [2, 4]},
}
SPACES = {
    "DQN": {
        "lr": {"choice": [5e-4, 1e-3, 2e-3]},
        "n_step": {"choice": [1, 3, 5]},
        "fcnet_hiddens": {"choice": [[64, 64], [128, 128]]},
        "train_batch_size": {"choice": [64, 128]},
        "num_envs_per_env_runner": {"choice": [4, 8]},
        "train_frequency": {"choice": [8]},
        "gradient_steps": {"choice": [8, 16]},
        "target_network_update_freq": {"choice": [128, 512]},
    },
    "SAC": _TWIN_SPACE
    | {"initial_alpha": {"choice": [0.2, 1]}, "alpha_lr": {"choice": [1e-3, 3e-3]}},
    "TD3": _TWIN_SPACE | {"exploration_noise": {"choice": [0.1, 0.2]}},
}
SPACES["PPO"] = {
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
# The envs of the other algorithms' test, and the steps that `preset: sb3` gets on each.
_BOX_TESTS = ["InvertedPendulum-v5", "Reacher-v5", "Hopper-v5"], 10_000
OFF_POLICY_TESTS = {
    "DQN": (["Acrobot-v1", "FrozenLake-v1", "Taxi-v3"], 100_000),
    "SAC": _BOX_TESTS,
    "TD3": _BOX_TESTS,
}


def sweep(spec: dict) -> pd.DataFrame:
    """Each run has a core to itself, and is not stacked."""
    usual = {"preset": "fast", "seeds": SEEDS, "loggers": [], "packing": {"max_stack": 1}}
    with tempfile.TemporaryDirectory() as out:
        return packtune.run(usual | spec, out).runs


def search(algorithm: str, samples: int) -> None:
    """A run's seconds count double where it misses the target."""
    seconds, space, is_ppo = {}, SPACES[algorithm], algorithm == "PPO"
    for env, (target, steps) in SEARCHED_ON[algorithm].items():
        spec = {"env": env, "params": space, "search": {"method": "random", "samples": samples}}
        stop = {"reward": target, "steps": steps, "window": 30 if is_ppo else 10}
        runs = sweep(spec | {"algorithm": algorithm, "stop": stop, "seeds": SEEDS if is_ppo else 2})
        runs["cost"] = runs["seconds"] * np.where(runs["score"] >= target, 1, 2)
        seconds[env] = runs.groupby(list(space))["cost"].mean()
    table = pd.DataFrame(seconds)
    table["x the best"] = np.exp(np.log(table / table.min()).mean(axis=1))
    print(table.sort_values("x the best").round(2).to_string())
    for name in space:
        print(name, np.exp(np.log(table["x the best"]).groupby(name).mean()).round(2).to_dict())


def theirs(env: str, seed: int) -> tuple[float, float]:
    """The mean of the last 100 episodes, and the seconds of training."""
    from stable_baselines3 import PPO

    torch.set_num_threads(1)
    model, began = PPO("MlpPolicy", env, seed=seed, device="cpu"), time.perf_counter()
    model.learn(THEIR_STEPS)
    return np.mean([each["r"] for each in model.ep_info_buffer]), time.perf_counter() - began


def baselines(algorithm: str) -> dict[str, tuple[float, float]]:
    """By env, the mean final score of the defaults, and their seconds."""
    if algorithm == "PPO":
        with multiprocessing.get_context("spawn").Pool() as pool:
            cases = [(env, seed) for env in TESTED_ON for seed in range(SEEDS)]
            found = pool.starmap(theirs, cases, chunksize=1)
        return dict(zip(TESTED_ON, np.reshape(found, (-1, SEEDS, 2)).mean(1), strict=True))
    envs, steps = OFF_POLICY_TESTS[algorithm]
    spec = {"env": envs, "algorithm": algorithm, "preset": "sb3", "seeds": 2}
    means = sweep(spec | {"stop": {"steps": steps, "window": 20}}).groupby("env")
    return {env: tuple(runs[["score", "seconds"]].mean()) for env, runs in means}


def test(algorithm: str) -> None:
    rows = []
    for env, (score, seconds) in baselines(algorithm).items():
        stop = {"reward": float(score), "seconds": float(seconds)}
        stop |= {"window": 100 if algorithm == "PPO" else 20}
        runs = sweep({"env": env, "algorithm": algorithm, "stop": stop})
        ours, reached = runs["seconds"].mean(), (runs["score"] >= score).sum()
        figures = f"{score:,.2f}", f"{seconds:.0f}", f"{ours:.1f}", f"{ours / seconds:.2f}"
        rows.append([env, *figures, f"{runs['steps'].mean():,.0f}", f"{reached} of {SEEDS}"])
    print_table(
        ["env", "their score", "its seconds", "ours", "share", "our steps", "reached"], rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["search", "test"])
    parser.add_argument("--algorithm", choices=SPACES, default="PPO")
    parser.add_argument("--samples", type=int, default=24)
    options = parser.parse_args()
    print(machine())
    with embedded_ray(this_machine()):
        if options.what == "search":
            search(options.algorithm, options.samples)
        else:
            test(options.algorithm)


if __name__ == "__main__":
    main()
