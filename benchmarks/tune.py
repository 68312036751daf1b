"""Times `packtune tune`, and gives its winner's results on the held-out seeds.

Usage: tune.py [SEARCH_SEED [PART_OF_AN_ENV ...]]
"""

import sys
import tempfile
from pathlib import Path

from timing import PACKTUNE, machine, print_table, timed

import packtune

HARD = Path(__file__).resolve().parent.parent / "tests" / "hard_envs.py"
SECONDS = {"LunarLander-v3": 180, "Pendulum-v1": 60, "Acrobot-v1": 60}
SECONDS |= {f"{HARD}:Patience": 60, f"{HARD}:Precision": 60}


def row(env: str, seed: int) -> list[str]:
    """Another search seed also has other seeds for its runs, though not for the held-out ones."""
    seeds = [5 * seed + each for each in range(1, 6)]
    changes = ["--set", f"search.seed={seed}", "--set", f"seeds={seeds}"] if seed else []
    with tempfile.TemporaryDirectory() as out:
        command = [*PACKTUNE, "tune", env, "--seconds", str(SECONDS[env]), "--out", out]
        took, sweep = timed(command + changes).seconds, packtune.load(out)
    best, gain, name = sweep.best, sweep.gain, env.rpartition(":")[2]
    if best is None:
        return [name, str(SECONDS[env]), f"{took:.0f}", "no winner", "", "", ""]
    print(name, best[sweep.internal.spec.searched].to_dict(), file=sys.stderr)
    sizes = f"{len(sweep.runs)} x {sweep.spec['stop']['steps']:,}"
    scores = (f"{best[f'confirmed_{each}']:.4g}" for each in ("evaluation.score", "score"))
    interval = f"{gain.value:.3g} ({gain.low:.3g} to {gain.high:.3g})"
    return [name, str(SECONDS[env]), f"{took:.0f}", sizes, *scores, interval]


if __name__ == "__main__":
    print(machine())
    seed, parts = int(sys.argv[1]) if sys.argv[1:] else 0, sys.argv[2:] or [""]
    rows = (row(env, seed) for env in SECONDS if any(part in env for part in parts))
    header = ["env", "seconds", "took", "runs x steps", "greedy", "score", "gain over the preset"]
    print_table(header, rows)
