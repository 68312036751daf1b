"""Sets `expected_time` beside the CPU time of the fused engine's iterations, with no Ray.

Usage: run_time.py [PART_OF_A_NAME ...]
"""

import contextlib
import sys
import time

from timing import machine, print_table

from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.resources.machines.speed import slowness_here
from packtune.resources.run_time import expected_time
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores
from packtune.sweeps.preparation.preparing import prepare
from packtune.worker.bookkeeping import ActiveRun, Bookkeeper
from packtune.worker.jobs import Job

STACKS, SECONDS = (1, 2, 8), 0.5
CASES = [
    *(("PPO", env, {}) for env in ("CartPole-v1", "Pendulum-v1", "Acrobot-v1", "LunarLander-v3")),
    *(("PPO", env, {}) for env in ("Walker2d-v5", "packtune/Pendulum-v1", "packtune/Acrobot-v1")),
    ("PPO", "CartPole-v1", {"num_epochs": 20, "train_batch_size": 512}),
    ("PPO", "CartPole-v1", {"fcnet_hiddens": [128, 128], "num_envs_per_env_runner": 32}),
    *(("DQN", env, {}) for env in ("CartPole-v1", "LunarLander-v3", "packtune/CartPole-v1")),
    ("DQN", "Acrobot-v1", {"n_step": 1, "gradient_steps": 2}),
    *(("SAC", env, {}) for env in ("Pendulum-v1", "Reacher-v5", "packtune/Pendulum-v1")),
    ("TD3", "Pendulum-v1", {"train_batch_size": 256}),
]


def estimate_over_real(algorithm: str, env: str, params: dict, stack: int) -> float:
    spec = {"env": env, "algorithm": algorithm, "preset": "fast", "params": params, "seeds": stack}
    prepared = prepare(spec | {"stop": {"steps": 10**8}})
    (config,), runs, stop = prepared.configs, prepared.runs, prepared.spec.stop
    active = {r.key: ActiveRun(Job(r, stop), RunRecord.of(r), SavedScores(None)) for r in runs}
    books = Bookkeeper(active, None, 0)
    batch, warm_up = config.params.batch_rows, config.params.warm_up
    with (
        contextlib.closing(StallWatch(600)) as watch,
        contextlib.closing(start_trainer(runs, Allocation(), {}, watch)) as trainer,
    ):
        for _ in range(warm_up // batch + 1):
            books.add(trainer.iterate(), 0)
        slowness_here.cache_clear()
        before, after = (expected_time(config, warm_up + n).of_stack(stack) for n in (0, batch))
        began, iterations = time.process_time(), 0
        while (seconds := time.process_time() - began) < SECONDS:
            books.add(trainer.iterate(), 0)
            iterations += 1
    return (after - before) * iterations / seconds


if __name__ == "__main__":
    rows = []
    for algorithm, env, params in CASES:
        name = ", ".join([f"{algorithm} on {env}", *(f"{k} {v}" for k, v in params.items())])
        if any(part in name for part in sys.argv[1:] or [""]):
            ratios = (estimate_over_real(algorithm, env, params, stack) for stack in STACKS)
            rows.append([name, *(f"{each:.2f}" for each in ratios)])
    print(machine())
    print_table(["estimate / real", *(f"a stack of {stack}" for stack in STACKS)], rows)
