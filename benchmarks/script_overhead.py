"""What a sweep of a script takes beyond the same commands, run side by side from a shell.

The shell is `xargs -P`, with a command on each core. The two take turns, so that a machine which
slows down is not charged to one of them. packtune's time includes its start and its report.
With `--idle` the scripts only sleep, so all the CPU time that it adds is packtune's own.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from timing import machine, print_table

PPO = Path(__file__).parent.parent / "examples" / "own_trainers" / "ppo.py"
CORES = len(os.sched_getaffinity(0))


def clocks() -> np.ndarray:
    """Seconds by the clock, and of work on all of this machine's CPUs."""
    times = psutil.cpu_times()
    return np.array([time.perf_counter(), times.user + times.nice + times.system])


def timed(command: list[str], **options: object) -> np.ndarray:
    began = clocks()
    subprocess.run(command, check=True, capture_output=True, text=True, **options)
    return clocks() - began


def in_shell(command: list[str], runs: int, steps: int) -> np.ndarray:
    lines = "".join(
        shlex.join(each.format(seed=seed, steps=steps) for each in command) + "\n"
        for seed in range(1, runs + 1)
    )
    threads = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
    with tempfile.TemporaryDirectory() as scratch:
        shell = ["xargs", "-P", str(CORES), "-L", "1", "env"]
        return timed(shell, input=lines, cwd=scratch, env=os.environ | threads)


def in_packtune(command: list[str], runs: int, steps: int) -> np.ndarray:
    script = {"command": command, "score": "charts/episodic_return"}
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "spec.json")
        spec.write_text(json.dumps({"script": script, "seeds": runs, "stop": {"steps": steps}}))
        return timed([sys.executable, "-m", "packtune", "run", str(spec)], cwd=scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--idle", type=float, help="Seconds of a script that only sleeps, instead.")
    options = parser.parse_args()
    command = [sys.executable, str(PPO), "--seed={seed}", "--total-timesteps={steps}"]
    if options.idle is not None:
        line = json.dumps({"steps": options.steps, "charts/episodic_return": 1})
        escaped = line.replace('"', '\\"').replace("{", "\\173").replace("}", "\\175")
        command = ["sh", "-c", f'sleep {options.idle}; printf "{escaped}"', "{seed}", "{steps}"]
    print(machine())
    rounds = [
        [way(command, options.runs, options.steps) for way in (in_shell, in_packtune)]
        for _ in range(options.rounds)
    ]
    rows = []
    for name, (shell, ours) in [*enumerate(rounds, 1), ("mean", np.mean(rounds, axis=0))]:
        added = [f"{each:.2f}" for each in (ours - shell) / options.runs]
        part = f"{ours[0] / shell[0] - 1:.1%}"
        rows.append([str(name), f"{shell[0]:.1f}", f"{ours[0]:.1f}", part, *added])
    print_table(["round", "shell, s", "packtune, s", "added", "s a run", "CPU s a run"], rows)


if __name__ == "__main__":
    main()
