"""Steps a second on the envs that people bring, beside the env alone and Stable-Baselines3.

All but the env processes run on one core. The contenders of a table take turns for some rounds.
A rate is the median of the rounds, and a ratio the median of their ratios, since a shared machine
changes its speed from one round to the next. Start-up is left out on all sides.
"""

import argparse
import contextlib
import os
import time
from collections.abc import Callable
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from timing import machine, print_table

from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.sweeps.preparation.preparing import prepare

PRIZES = f"{Path(__file__).parent / 'made_up_envs.py'}:Prizes"
STACK, MUJOCO = 8, ("Hopper-v4", "Walker2d-v4")
CLEANRL = {
    "num_envs_per_env_runner": 1,
    "train_batch_size": 2048,
    "minibatch_size": 64,
    "num_epochs": 10,
    "fcnet_hiddens": [64, 64],
    "lr": 3e-4,
    "lambda": 0.95,
    "clip_param": 0.2,
    "vf_loss_coeff": 0.5,
    "vf_clip_param": None,
    "use_kl_loss": False,
    "grad_clip": 0.5,
    "free_log_std": True,
    "normalize_observations": True,
    "normalize_rewards": True,
}
SMALL = {
    "num_envs_per_env_runner": 16,
    "train_batch_size": 1024,
    "minibatch_size": 128,
    "num_epochs": 4,
    "fcnet_hiddens": [64, 64],
    "lr": 3e-4,
}
Round = Callable[[], int]
"""Does a stretch of work, and returns its env steps."""


class Contenders(contextlib.ExitStack):
    def packtune(
        self,
        env: str,
        params: dict,
        runs: int = STACK,
        repeats: int = 1,
        keys: dict | None = None,
        **config,
    ) -> Round:
        spec = {"env": env, "env_config": config, "params": params, "seeds": runs}
        runs_of_spec = prepare(spec | (keys or {}) | {"stop": {"steps": 10**9}}).runs
        watch = self.enter_context(contextlib.closing(StallWatch(600)))
        trainer = start_trainer(runs_of_spec, Allocation(), {}, watch)
        self.callback(trainer.close)
        self.trainer = trainer
        return lambda: sum(run.steps for _ in range(repeats) for run in trainer.iterate().values())


def rates(contenders: dict[str, Round], rounds: int = 3) -> dict[str, np.ndarray]:
    found: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(1 + rounds):
        for name, work in contenders.items():
            began = time.perf_counter()
            found[name].append(work() / (time.perf_counter() - began))
    return {name: np.array(each[1:]) for name, each in found.items()}


def report(title: str, found: dict[str, np.ndarray], *bases: str) -> None:
    rows = [
        [name, f"{np.median(rate):,.0f}", *(f"{np.median(rate / found[b]):.2f}" for b in bases)]
        for name, rate in found.items()
    ]
    print()
    print_table([title, "steps/s", *(f"x {base}" for base in bases)], rows)


def env_alone(name: str) -> Round:
    """One env under the actions of an untrained policy, which are drawn beforehand."""
    env = gym.make(name, disable_env_checker=True)
    env.reset(seed=0)
    drawn = np.random.default_rng(0).normal(size=(STACK * 2048, *env.action_space.shape))
    actions = list(drawn.clip(-1, 1).astype(np.float32))

    def play() -> int:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        return len(actions)

    return play


def peer(model) -> Round:
    steps = model.n_steps * model.n_envs
    return lambda: model.learn(steps, reset_num_timesteps=False) and steps


def mujoco() -> None:
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    for name in MUJOCO:
        # Its defaults are CleanRL's shapes.
        theirs = PPO("MlpPolicy", VecNormalize(make_vec_env(name)), device="cpu")
        with Contenders() as ours:
            contenders = {
                "the env alone": env_alone(name),
                "packtune": ours.packtune(name, CLEANRL),
                "SB3": peer(theirs),
            }
            report(name, rates(contenders, rounds=9), "the env alone", "SB3")


def envpool() -> None:
    sixteen = CLEANRL | {"num_envs_per_env_runner": 16}
    for name in MUJOCO:
        with Contenders() as ours:
            contenders = {
                "the env alone": env_alone(name),
                "envpool, 1 env a run": ours.packtune(f"envpool/{name}", CLEANRL),
                "envpool, 16 envs a run": ours.packtune(f"envpool/{name}", sixteen),
            }
            report(name, rates(contenders), "the env alone")


def action_spaces() -> None:
    with Contenders() as ours:
        masked = SMALL | {"action_mask": True}
        found = rates(
            {
                "Discrete": ours.packtune(PRIZES, SMALL, repeats=10),
                "MultiDiscrete": ours.packtune(PRIZES, SMALL, repeats=10, actions="multidiscrete"),
                "Discrete, masked": ours.packtune(PRIZES, masked, repeats=10),
            }
        )
    report("12 options", found, "Discrete")


def lstm() -> None:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env

    shapes = {"num_envs_per_env_runner": 8, "train_batch_size": 1024, "num_epochs": 10}
    for cells in (64, 256):
        params = SMALL | shapes | {"use_lstm": True, "lstm_cell_size": cells}
        theirs = RecurrentPPO(
            "MlpLstmPolicy",
            make_vec_env("CartPole-v1", 8),
            policy_kwargs={"lstm_hidden_size": cells},
            device="cpu",
        )
        with Contenders() as ours:
            found = rates(
                {
                    "RecurrentPPO": peer(theirs),
                    "packtune, a stack of 8": ours.packtune("CartPole-v1", params),
                    "packtune, one run": ours.packtune("CartPole-v1", params, runs=1),
                }
            )
        report(f"CartPole-v1, {cells} cells", found, "RecurrentPPO")


def processes() -> None:
    with Contenders() as ours:
        contenders, trainers = {}, []
        for count in (0, 4, 16):
            params = SMALL | {"num_env_processes": count}
            contenders[f"{count} processes"] = ours.packtune(PRIZES, params, 4, seconds=0.002)
            trainers.append(ours.trainer)
        found = rates(contenders)
        weights = [trainer.state["weights"] for trainer in trainers]
        assert all(torch.equal(weights[0], each) for each in weights), "the weights differ"
    report("an env that waits 2 ms, 4 runs", found, "0 processes")


PARTS = {each.__name__: each for each in (mujoco, envpool, action_spaces, lstm, processes)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    torch.set_num_threads(1)
    print(machine())
    cores = os.sched_getaffinity(0)
    for name in [only] if only else PARTS:
        os.sched_setaffinity(0, cores if name == "processes" else {min(cores)})
        PARTS[name]()


if __name__ == "__main__":
    main()
