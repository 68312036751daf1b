"""Trains the same sweeps with a given commit and with this checkout, and compares them.

By default the sweeps are tiny, and every run's id and history must be equal, timings apart.
With --speed it times the reference sweep with each in turn. Both sides use this Python's
libraries, and are driven through the `packtune` command alone.
"""

import argparse
import compileall
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from timing import PACKTUNE, machine, print_table, timed

from packtune.provenance.versions import ARITHMETIC

ROOT = Path(__file__).resolve().parent.parent
TINY = {"lr": 3e-3, "num_gpus": 0, "num_envs_per_env_runner": 4, "train_batch_size": 128}
MLP = TINY | {"fcnet_hiddens": [20, 12], "num_epochs": 2}
PPO = MLP | {"minibatch_size": 48}
PPG = {"updates_per_batch": 2, "skips": 1, "n_pi": 2, "retune_epochs": 2, "aux_minibatch_size": 64}
EXTRAS = {
    "normalize_observations": True,
    "normalize_rewards": True,
    "adaptive_gamma": True,
    "restore_best": True,
    "recompute_advantages": True,
    "lr_schedule": {"grid": ["linear", "exponential"]},
    "clip_schedule": "linear",
    "entropy_schedule": "linear",
    "schedule_steps": 1000,
    "entropy_coeff": 0.01,
    "grad_clip": 0.5,
    "weight_decay": 0.01,
    "evaluation_interval": 2,
    "evaluation_duration": 2,
}
CNN = {"cnn_channels": [4, 4, 4], "cnn_hidden": 16, "num_epochs": 1}
BOTH_BACKENDS = {"compile": {"grid": ["auto", "eager"]}}
# The window is named, since its default differs between releases.
COMMON = {"seeds": 2, "stop": {"iterations": 4, "window": 100}}
SWEEPS = {
    "C back end and eager": {
        "env": "CartPole-v1",
        "params": PPO | BOTH_BACKENDS | {"precision": {"grid": ["fp32", "fp16-mixed"]}},
    },
    # The first release normalised and sampled for a Gymnasium env in torch, where the kernel now
    # does. So with such an env, only eager runs are still that release's.
    "every option of PPO": {"env": "Pendulum-v1", "params": PPO | EXTRAS | {"compile": "eager"}},
    "every option in the kernel": {"env": "packtune/Pendulum-v1", "params": PPO | EXTRAS},
    "PPG": {
        "env": "CartPole-v1",
        "algorithm": "PPG",
        "params": MLP
        | PPG
        | {"optimizers": {"grid": ["separate", "same_lr", "single"]}, "max_minibatch_size": 40}
        | {"vf_share_layers": {"grid": [False, True]}},
    },
    "a torch env": {
        "env": "packtune/Pendulum-v1",
        "params": PPO | BOTH_BACKENDS | {"free_log_std": {"grid": [False, True]}},
    },
    "a CNN on Atari": {
        "env": "ALE/Breakout-v5",
        "params": TINY
        | CNN
        | {"terminal_on_life_loss": True, "clip_rewards": True, "num_envs_per_env_runner": 2}
        | {"vf_share_layers": {"grid": [False, True]}},
        "seeds": 1,
    },
    "PPG with a CNN on Procgen": {
        "env": "Procgen/MinerEasy-v0",
        "algorithm": "PPG",
        "params": TINY | CNN | PPG | {"model": "impala_cnn", "augment": True},
        "seeds": 1,
    },
    "RLlib": {"env": "CartPole-v1", "engine": "rllib", "params": PPO, "seeds": 1},
}


def run_with(tree: Path, spec: Path, out: Path) -> float:
    """Run a sweep with the packtune in `tree`, and return its seconds."""
    # Python and Ray's workers both look in the working folder first.
    with contextlib.chdir(tree):
        # Reading the memory of every process would take time from them.
        return timed([*PACKTUNE, "run", str(spec), "--out", str(out)], tree=False).seconds


def histories(out: Path) -> dict[str, dict]:
    """Each run's history without its timings, by the run's file name, which holds its id."""
    found = {}
    for path in out.glob("runs/*.json"):
        history = json.loads(path.read_text())["history"]
        found[path.stem] = {name: each for name, each in history.items() if "seconds" not in name}
    return found


def compare_results(theirs: Path, scratch: Path, only: str) -> bool:
    """The kernel's bits hold within a revision of the arithmetic. Torch's hold across them."""
    same, versions = True, theirs / "packtune" / "provenance" / "versions.py"
    same_revision = versions.exists() and f"ARITHMETIC = {ARITHMETIC}\n" in versions.read_text()
    for number, name in enumerate(name for name in SWEEPS if only in name):
        spec = scratch / "spec.json"
        sweep = COMMON | SWEEPS[name]
        if not same_revision and sweep.get("engine") != "rllib":
            sweep["params"] = sweep["params"] | {"compile": "eager"}
        spec.write_text(json.dumps(sweep))
        before, after = scratch / f"before-{number}", scratch / f"after-{number}"
        run_with(theirs, spec, before)
        run_with(ROOT, spec, after)
        old, new = histories(before), histories(after)
        differing = sorted(run for run in old | new if not old.get(run) or old[run] != new.get(run))
        same &= not differing
        outcome = f"DIFFERENT: {', '.join(differing)}" if differing else f"{len(old)} runs equal"
        print(f"{name}: {outcome}", flush=True)
    return same


def compare_speed(theirs: Path, scratch: Path, commit: str, rounds: int) -> None:
    """The first round only fills the caches of compiled code. The sides take turns to lead."""
    trees, spec = {commit: theirs, "this checkout": ROOT}, ROOT / "benchmarks" / "reference.yaml"
    seconds = {name: [] for name in trees}
    for tree in trees.values():  # As an installation does. Python may be set to write no bytecode.
        compileall.compile_dir(tree / "packtune", quiet=1)
    for number in range(rounds + 1):
        for name in list(trees)[:: -1 if number % 2 else 1]:
            seconds[name].append(run_with(trees[name], spec, scratch / f"{name}-{number}"))
    medians = {name: statistics.median(each[1:]) for name, each in seconds.items()}
    print(machine())
    print_table(
        ["packtune", "median", "each round"],
        [
            [name, f"{medians[name]:.1f} s", ", ".join(f"{s:.1f}" for s in each[1:])]
            for name, each in seconds.items()
        ],
    )
    ratios = [old / new for old, new in zip(*seconds.values(), strict=True)][1:]
    print(
        f"This checkout is {medians[commit] / medians['this checkout']:.2f}x as fast as {commit} "
        f"({min(ratios):.2f} to {max(ratios):.2f} in single rounds)."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--only", default="", help="train the sweeps whose names hold this")
    parser.add_argument("--speed", type=int, metavar="ROUNDS", help="time the reference sweep")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (theirs := Path(scratch, "commit")).mkdir()
        archive = subprocess.check_output(["git", "-C", ROOT, "archive", arguments.commit])
        subprocess.run(["tar", "-x", "-C", theirs], input=archive, check=True)
        if arguments.speed:
            compare_speed(theirs, Path(scratch), arguments.commit, arguments.speed)
        elif not compare_results(theirs, Path(scratch), arguments.only):
            sys.exit(1)


if __name__ == "__main__":
    main()
