"""Checks the surrogates' verdict with real training, on three of the unseen tasks.

`auto` gets the env steps of 32 runs, and Optuna's TPE 96 runs. Both begin at the preset. Each
winner, and the preset, is then trained on seeds that no search saw. It also times how long `auto`
thinks, and how much of the search's time the cores spend in trials.

Usage: live.py [SEARCH_SEEDS]
"""

import sys
import tempfile
import time
from unittest import mock

import numpy as np
import pandas as pd
from scipy import stats
from tasks import TASKS, SearchTask

import packtune
from packtune.cluster.embedded.start import embedded_ray
from packtune.resources.machines.nodes import this_machine
from packtune.sweeps.searches.auto.method import AutoSearch

NAMES = ["PPO-InvertedPendulum", "DQN-FrozenLake", "SAC-Reacher"]
OURS, THEIRS, HELD_OUT = 32, 96, 12


def run(spec: dict) -> packtune.Sweep:
    with tempfile.TemporaryDirectory() as out:
        return packtune.run(spec, out)


def held_out(task: SearchTask, sample: dict, search_seed: int) -> float:
    """The mean evaluation on fresh seeds, which are the same for each method of a search seed."""
    seeds = [10_000 * (search_seed + 1) + each for each in range(HELD_OUT)]
    spec = task.spec() | {"params": sample, "seeds": seeds, "final_evaluation": {"episodes": 20}}
    return run(spec).runs["evaluation.score"].mean()


def searched(task: SearchTask, seed: int, seeds: int, **search) -> tuple[dict, dict]:
    """A search's winner, and what it took."""
    thinking, jobs = [], AutoSearch.jobs

    def timed_jobs(*arguments):
        began = time.perf_counter()
        found = jobs(*arguments)
        thinking.append(time.perf_counter() - began)
        return found

    own = [100 * seed + each for each in range(1, seeds + 1)]
    with mock.patch.object(AutoSearch, "jobs", timed_jobs):
        sweep = run(task.spec(seed=seed, **search) | {"seeds": own})
    trials = sweep.runs.groupby("trial_id").agg({"started": "min", "ended": "max"})
    span = (trials["ended"].max() - trials["started"].min()).total_seconds()
    busy = (trials["ended"] - trials["started"]).sum().total_seconds()
    facts = {"seconds": span, "thinking": sum(thinking) / span}
    facts["busy"] = busy / span / this_machine().cpus
    return sweep.configs[list(task.axes)][:1].to_dict("records")[0], facts


def main(search_seeds: int) -> None:
    rows = []
    for seed, task in ((seed, TASKS[name]) for seed in range(search_seeds) for name in NAMES):
        found = {
            "preset": (task.preset, {}),
            "auto": searched(task, seed, 5, method="auto", steps=OURS * task.steps),
            "TPE": searched(task, seed, 1, method="optuna", samples=THEIRS, try_first=[{}]),
        }
        for method, (sample, facts) in found.items():
            score = held_out(task, sample, seed)
            rows.append({"task": task.name, "method": method, "score": score} | facts)
            print(rows[-1], flush=True)
    grouped = pd.DataFrame(rows).groupby(["task", "method"], sort=False)
    each = grouped["score"].agg(lambda scores: np.round(scores, 2).tolist())
    print(grouped.mean().round(3).assign(each=each).to_string())
    for name in NAMES:
        ours, theirs = (grouped.get_group((name, method))["score"] for method in ("auto", "TPE"))
        low, high = stats.ttest_rel(ours, theirs).confidence_interval()
        print(f"{name}: auto leads TPE by {(low + high) / 2:+.3g} ± {(high - low) / 2:.2g}")


if __name__ == "__main__":
    with embedded_ray(this_machine()):
        main(int(sys.argv[1]) if sys.argv[1:] else 8)
