"""Success rate and speed of SAC with hindsight replay on one core, beside Stable-Baselines3's.

Both have the same settings, seeds and steps, and each trained policy plays the same number of
greedy episodes. packtune trains its seeds as a stack, and Stable-Baselines3 one after another. The
two take turns, since a shared machine changes its speed. Start-up and evaluation are not timed.

It fails if packtune's mean is below the other's 95% interval, or it is under 3 times as fast.
FetchReach-v4 needs a gymnasium-robotics that can read this MuJoCo; see docs/guides/envs.md.
"""

import argparse
import os
import sys
import time
from typing import NamedTuple

import gymnasium as gym
import gymnasium_robotics
import numpy as np
import torch
from env_speed import Contenders
from scipy import stats
from stable_baselines3 import SAC, HerReplayBuffer
from timing import machine, print_table

from packtune.search_spaces.schema.sections import FinalEvaluation

gym.register_envs(gymnasium_robotics)


class Task(NamedTuple):
    """An episode succeeds if `info[success]` holds at its `last` step, or at any (`max`)."""

    success: str
    reduce: str
    steps: int


TASKS = {
    "PointMaze_Open-v3": Task("success", "max", 12_000),
    "FetchReach-v4": Task("is_success", "last", 12_000),
}
# The Zoo's for FetchReach, but for its normalising wrapper, with one update for each step.
RATE, GAMMA, HIDDENS, BATCH, WARM_UP, CAPACITY, GOALS = 1e-3, 0.95, [64, 64], 256, 1000, 10**6, 4
TURN, EPISODES, WANTED_RATIO = 500, 50, 3
PARAMS = {
    **dict.fromkeys(["actor_lr", "critic_lr", "alpha_lr"], RATE),
    "gamma": GAMMA,
    "fcnet_hiddens": HIDDENS,
    "train_batch_size": BATCH,
    "num_steps_sampled_before_learning_starts": WARM_UP,
    "replay_capacity": CAPACITY,
    "her": True,
    "n_sampled_goal": GOALS,
    "goal_selection_strategy": "future",
    "num_gpus": 0,
}


def peer(name: str, task: Task, seed: int) -> SAC:
    """Its buffer is only as large as the run, since each of its updates scans all of it."""
    return SAC(
        "MultiInputPolicy",
        gym.make(name, disable_env_checker=True),
        learning_rate=RATE,
        gamma=GAMMA,
        policy_kwargs={"net_arch": HIDDENS},
        batch_size=BATCH,
        learning_starts=WARM_UP,
        buffer_size=min(CAPACITY, task.steps + TURN),
        replay_buffer_class=HerReplayBuffer,
        replay_buffer_kwargs={"n_sampled_goal": GOALS, "goal_selection_strategy": "future"},
        seed=seed,
        device="cpu",
    )


def peers_success(model: SAC, name: str, task: Task, seed: int) -> float:
    env, successes = gym.make(name, disable_env_checker=True), []
    env.reset(seed=10_000 + seed)
    for _ in range(EPISODES):
        observation, flags, is_over = env.reset()[0], [], False
        while not is_over:
            action, _ = model.predict(observation, deterministic=True)
            observation, _, terminated, truncated, info = env.step(action)
            is_over = terminated or truncated
            flags.append(info[task.success])
        successes.append(max(flags) if task.reduce == "max" else flags[-1])
    return float(np.mean(successes))


def interval(rates: list[float]) -> tuple[float, float]:
    """Student's 95% interval of the mean over seeds."""
    reach = stats.t.ppf(0.975, len(rates) - 1) * stats.sem(rates)
    return max(np.mean(rates) - reach, 0), min(np.mean(rates) + reach, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", choices=TASKS, default=next(iter(TASKS)))
    parser.add_argument("--seeds", type=int, default=4)
    parser.add_argument("--steps", type=int, help="of each run; by default the task's")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    name, seeds = options.env, range(options.seeds)
    task = TASKS[name]._replace(steps=options.steps or TASKS[name].steps)
    clock = time.process_time if options.cpu_time else time.perf_counter
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(machine())

    keys = {"algorithm": "SAC", "preset": "sb3", "metrics": [{task.success: task.reduce}]}
    with Contenders() as each:
        iterate = each.packtune(name, PARAMS, len(seeds), keys=keys)
        models = [peer(name, task, seed) for seed in seeds]
        steps, seconds = np.zeros(2), np.zeros(2)
        for goal in range(TURN, task.steps + 1, TURN):
            began = clock()
            while steps[0] < goal * len(seeds):
                steps[0] += iterate()
            between = clock()
            for model in models:
                model.learn(TURN, reset_num_timesteps=False)
            seconds += between - began, clock() - between
        steps[1] = sum(model.num_timesteps for model in models)
        runs = [member.run.key for member in each.trainer.members]
        played = each.trainer.evaluate(runs, FinalEvaluation(episodes=EPISODES))
    ours = [float(np.mean(played[run].metrics[task.success])) for run in runs]
    theirs = [peers_success(model, name, task, seed) for seed, model in enumerate(models)]

    speeds, rows = steps / seconds, []
    for row, (who, rates) in enumerate({"packtune": ours, "SB3": theirs}.items()):
        low, high = interval(rates)
        success = f"{np.mean(rates):.3f}", f"{low:.3f} to {high:.3f}"
        by_seed = ", ".join(f"{rate:.2f}" for rate in rates)
        speed = f"{speeds[row]:,.0f}", f"{speeds[row] / speeds[1]:.1f}"
        rows.append([who, f"{steps[row] / len(seeds):,.0f}", *success, by_seed, *speed])
    print()
    print_table([name, "steps", "success", "95% interval", "by seed", "steps/s", "x SB3"], rows)
    (low, high), mean = interval(theirs), np.mean(ours)
    place = "below" if mean < low else "above" if mean > high else "within"
    print(f"\npacktune's success rate is {place} the interval of SB3's.")
    sys.exit(place == "below" or bool(speeds[0] < WANTED_RATIO * speeds[1]))


if __name__ == "__main__":
    main()
