"""What a sweep of a script takes beyond the same commands, run side by side from a shell.

The shell is `xargs -P`, with a command on each core. The two take turns, so that a machine which
slows down is not charged to one of them. packtune's time includes its start and its report.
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

from timing import machine, print_table

PPO = Path(__file__).parent.parent / "examples" / "own_trainers" / "ppo.py"
CORES = len(os.sched_getaffinity(0))


def timed(command: list[str], **options: object) -> float:
    began = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True, text=True, **options)
    return time.perf_counter() - began


def in_shell(command: list[str], runs: int, steps: int) -> float:
    lines = "".join(
        shlex.join(each.format(seed=seed, steps=steps) for each in command) + "\n"
        for seed in range(1, runs + 1)
    )
    threads = {f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")}
    with tempfile.TemporaryDirectory() as scratch:
        shell = ["xargs", "-P", str(CORES), "-L", "1", "env"]
        return timed(shell, input=lines, cwd=scratch, env=os.environ | threads)


def in_packtune(command: list[str], runs: int, steps: int) -> float:
    script = {"command": command, "score": "charts/episodic_return"}
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "spec.json")
        spec.write_text(json.dumps({"script": script, "seeds": runs, "stop": {"steps": steps}}))
        return timed([sys.executable, "-m", "packtune", "run", str(spec)], cwd=scratch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("--steps", type=int, default=300_000)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--idle", type=float, help="Seconds of a script that only sleeps, instead.")
    options = parser.parse_args()
    command = [sys.executable, str(PPO), "--seed={seed}", "--total-timesteps={steps}"]
    if options.idle is not None:
        line = json.dumps({"steps": options.steps, "charts/episodic_return": 1})
        escaped = line.replace('"', '\\"').replace("{", "\\173").replace("}", "\\175")
        command = ["sh", "-c", f'sleep {options.idle}; printf "{escaped}"', "{seed}", "{steps}"]
    print(machine())
    rows = []
    for _ in range(options.rounds):
        shell, ours = (way(command, options.runs, options.steps) for way in (in_shell, in_packtune))
        added = f"{(ours - shell) / options.runs:.2f}", f"{ours / shell - 1:.1%}"
        rows.append([str(options.runs), f"{shell:.1f}", f"{ours:.1f}", *added])
    print_table(["runs", "shell, s", "packtune, s", "added, s a run", "added"], rows)


if __name__ == "__main__":
    main()
