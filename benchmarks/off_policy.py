"""Steps a second of SAC, TD3 and DQN on one core, beside Stable-Baselines3 and SBX.

packtune trains a stack of 8. The contenders take turns as in env_speed.py, and each is learning
from the first round that counts. SBX gets an environment of its own, .venv-sbx.
"""

import argparse
import json
import os
import subprocess
import sys

import torch
from contenders import HERE, peer_python
from env_speed import Contenders, Round, rates, report
from timing import machine

from packtune.search_spaces.reading.document import read_document

ZOO_CARTPOLE = {
    "learning_rate": 2.3e-3,
    "batch_size": 64,
    "buffer_size": 100_000,
    "learning_starts": 1000,
    "target_update_interval": 10,
    "train_freq": 256,
    "gradient_steps": 128,
    "exploration_fraction": 1e-9,
    "exploration_final_eps": 0.04,
    "policy_kwargs": {"net_arch": [256, 256]},
}


def peer(
    lifetime: Contenders, library: str, algorithm: str, env: str, steps: int, settings: dict
) -> Round:
    python = peer_python("sbx") if library == "sbx" else sys.executable
    command = [
        python,
        HERE / "peers" / "off_policy.py",
        library,
        algorithm,
        env,
        json.dumps(settings),
    ]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    lifetime.enter_context(process)

    def train() -> int:
        print(steps, file=process.stdin, flush=True)
        return int(process.stdout.readline())

    return train


def continuous(algorithm: str, width: int) -> None:
    """Pendulum, with one update a step on 256 samples."""
    hiddens, env = [width, width], "Pendulum-v1"
    params = {"fcnet_hiddens": hiddens, "steps_per_iteration": 200 if width < 256 else 50}
    params["num_steps_sampled_before_learning_starts"] = 10
    theirs = algorithm, env, 300, {"learning_starts": 10, "policy_kwargs": {"net_arch": hiddens}}
    with Contenders() as each:
        contenders = {
            "packtune": each.packtune(env, params, keys={"algorithm": algorithm, "preset": "sb3"}),
            "SB3": peer(each, "stable_baselines3", *theirs),
            "SBX": peer(each, "sbx", *theirs),
        }
        report(f"{algorithm}, {width}x{width}", rates(contenders, rounds=5), "SB3", "SBX")


def dqn() -> None:
    """The Zoo's CartPole settings, once exploration has ended."""
    spec = read_document(HERE.parent / "examples" / "published" / "dqn_cartpole.yaml").data
    params = spec["params"] | {"epsilon_steps": 1, "evaluation_interval": None}
    with Contenders() as each:
        contenders = {
            "packtune": each.packtune(
                spec["env"], params, repeats=2, keys={"algorithm": "DQN", "preset": "sb3"}
            ),
            "SB3": peer(each, "stable_baselines3", "DQN", spec["env"], 2048, ZOO_CARTPOLE),
        }
        report("DQN, CartPole", rates(contenders, rounds=5), "SB3")


PARTS = {
    "sac": lambda: [continuous("SAC", width) for width in (256, 64)],
    "td3": lambda: [continuous("TD3", width) for width in (256, 64)],
    "dqn": dqn,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    peer_python("sbx")
    torch.set_num_threads(1)
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(machine())
    for name in [only] if only else PARTS:
        PARTS[name]()


if __name__ == "__main__":
    main()
