"""Sets the time that `packtune plan` estimates beside that of `packtune run`, on an idle machine.

Usage: wall_clock.py [PART_OF_A_NAME ...]
"""

import json
import sys
import tempfile
from pathlib import Path

from timing import PACKTUNE, machine, print_table, timed

RATES = {"lr": {"grid": [1e-3, 4e-3]}}
SWEEPS = {
    "a vector env, confirmed and rerun": {
        "env": "CartPole-v1",
        "params": RATES,
        "seeds": 4,
        "stop": {"steps": 100_000},
        "checks": {"confirm_seeds": 3, "reruns": 1},
    },
    "a Python env, Optuna with halving": {
        "env": "Pendulum-v1",
        "params": {"lr": {"loguniform": [3e-4, 1e-2]}, "num_epochs": {"choice": [3, 10]}},
        "search": {"method": "optuna", "samples": 24, "halving": True},
        "stop": {"steps": 80_000},
    },
    "a torch env, PBT": {
        "env": "packtune/Pendulum-v1",
        "params": {"lr": {"loguniform": [3e-4, 1e-2]}},
        "search": {"method": "pbt", "population": 8, "interval": 50_000},
        "stop": {"steps": 150_000},
    },
    "MuJoCo, evaluated": {
        "env": "HalfCheetah-v5",
        "params": RATES,
        "seeds": 2,
        "final_evaluation": {"episodes": 20},
        "stop": {"steps": 80_000},
    },
    "DQN": {
        "env": "Acrobot-v1",
        "algorithm": "DQN",
        "params": RATES | {"n_step": {"grid": [1, 5]}},
        "stop": {"steps": 50_000},
    },
    "SAC": {
        "env": "Pendulum-v1",
        "algorithm": "SAC",
        "params": {"train_batch_size": {"grid": [64, 256]}},
        "seeds": 3,
        "stop": {"steps": 20_000},
    },
    "RLlib": {
        "env": "CartPole-v1",
        "preset": None,
        "engine": "rllib",
        "params": RATES | {"num_envs_per_env_runner": 16, "num_epochs": 6},
        "stop": {"steps": 24_000},
    },
    "a slow env, in processes": {
        "env": f"{Path(__file__).resolve().parent}/made_up_envs.py:Prizes",
        "env_config": {"seconds": 0.002},
        "params": {"num_env_processes": 8, "num_cpus_per_env_process": 0.1},
        "seeds": 2,
        "stop": {"steps": 30_000},
    },
}


def row(name: str) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.json")
        spec.write_text(json.dumps({"preset": "fast"} | SWEEPS[name]))
        plan = json.loads(timed([*PACKTUNE, "plan", str(spec), "--json"]).output)
        real = timed([*PACKTUNE, "run", str(spec), "--out", f"{folder}/out"]).seconds
    estimate = plan["estimated_seconds"]
    return [name, f"{estimate:.0f} s", f"{real:.0f} s", f"{estimate / real:.2f}"]


if __name__ == "__main__":
    print(machine())
    names = [name for name in SWEEPS if any(part in name for part in sys.argv[1:] or [""])]
    print_table(["sweep", "estimate", "real", "estimate / real"], list(map(row, names)))
