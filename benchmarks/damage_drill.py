"""Damages a finished sweep in seeded ways, and demands that no damage goes unnoticed or unrepaired.

Each time, a file of a fresh copy is emptied, cut, bit-flipped, deleted, copied or swapped. `check`
must then give the undamaged answer or name the file, and `run` must bring back the same history,
ranking and verdicts. The commands run in this process, on one private Ray.
"""

import argparse
import contextlib
import io
import json
import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import packtune
from packtune.cli.main import app
from packtune.cli.outcome import exit_status
from packtune.cluster.embedded.start import embedded_ray
from packtune.resources.machines.nodes import this_machine

SPEC = {
    "env": "CartPole-v1",
    "params": {
        "lr": {"loguniform": [1e-4, 1e-1]},
        "num_gpus": 0,
        "num_envs_per_env_runner": 4,
        "train_batch_size": 128,
        "num_epochs": 2,
        "fcnet_hiddens": [16],
    },
    "seeds": 2,
    "search": {"method": "optuna", "samples": 6, "batch": 3, "halving": {"factor": 3}},
    "stop": {"steps": 900, "window": 5},
    "checks": {"reward": 10, "reruns": 1, "confirm_seeds": 1, "finalists": 1},
}
# DQN has the parts of its replay buffers, and a population its generations.
POPULATION = SPEC | {
    "algorithm": "DQN",
    "params": {
        "lr": {"loguniform": [1e-4, 1e-1]},
        "num_gpus": 0,
        "fcnet_hiddens": [16],
        "train_frequency": 8,
        "steps_per_iteration": 128,
        "num_steps_sampled_before_learning_starts": 64,
    },
    "search": {"method": "pbt", "population": 4, "interval": 256},
}
# Each pattern is as likely to be struck as any other, so those that matter most are listed twice.
TARGETS = [
    *("sweep.json", "sweep.backup.json", "search/*", "runs/*-0.json", "runs/*"),
    *("checkpoints/**/*.pickle", "policies/*", "[dr]*.lo[cg]*", "tensorboard/*/*/*", "sweep.json"),
]
DAMAGES = ["emptied", "cut", "flipped", "deleted", "copied", "swapped"]


def command(*arguments: object) -> tuple[int, str]:
    """The exit status and the output of a command. An unexpected error ends the drill."""
    output = io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(output):
        status = exit_status(lambda: app(list(map(str, arguments)), standalone_mode=False))
    return status, output.getvalue()


def damage(out: Path, other_sweep: Path, how: str, draws: random.Random) -> list[Path]:
    """Strike one file of the folder. Returns the files that have changed."""
    pattern = draws.choice(TARGETS)
    path = draws.choice(sorted(out.glob(pattern)))
    content = bytearray(path.read_bytes())
    position = int(draws.random() * len(content))
    alike = [each for each in sorted(out.glob(pattern)) if each != path]
    partner = draws.choice(
        alike if alike and draws.random() < 0.7 else sorted(filter(Path.is_file, out.glob("*/*.*")))
    )
    if how == "emptied":
        path.write_bytes(b"")
    elif how == "cut":
        path.write_bytes(content[:position])
    elif how == "flipped" and content:
        content[position] ^= 1 << draws.randrange(8)
        path.write_bytes(content)
    elif how == "deleted":
        path.unlink()
    elif how == "copied":
        foreign = draws.choice(sorted(other_sweep.glob(pattern)))
        source, path = draws.choice(
            [
                (path, path.with_stem(f"{path.stem} 2")),
                (foreign, out / foreign.relative_to(other_sweep)),
                (partner, path),
            ]
        )
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(source.read_bytes())
    elif how == "swapped":
        path.write_bytes(partner.read_bytes())
        partner.write_bytes(content)
        return [path, partner]
    return [path]


def results(out: Path) -> tuple:
    sweep = packtune.load(out)
    history = sweep.history[["run_id", "rerun", "iteration", "steps", "fingerprint"]]
    ranking = sweep.configs[["config_id", "status", "objective"]]
    policies = sorted(path.name for path in out.glob("policies/*-0.safetensors"))
    return history.to_csv(), ranking.to_csv(), policies


def drill(scratch: Path, written: dict, count: int) -> None:
    scratch.mkdir()
    spec, whole, other, out = (scratch / name for name in ("spec.json", "whole", "other", "out"))
    spec.write_text(json.dumps(written))
    assert command("run", spec, "--out", whole)[0] == 0
    # The same runs, trained for fewer steps, and some more: the most deceptive source of copies.
    command("run", spec, "--out", other, "--set", "stop.steps=600", "--set", "seeds=3")
    undamaged, expected, tally = command("check", whole), results(whole), Counter()
    for number in range(count):
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(whole, out)
        how = DAMAGES[number % len(DAMAGES)]
        struck = [str(p.relative_to(out)) for p in damage(out, other, how, random.Random(number))]
        what = f"{number}: {' and '.join(struck)} {how}"
        status, answer = command("check", out)
        is_named = status != 0 and any(name in answer for name in struck)
        assert is_named or (status, answer) == undamaged, f"{what}; check said:\n{answer}"
        status, output = command("run", spec, "--out", out)
        assert status == 0, f"{what}; run said:\n{output}"
        assert command("check", out) == undamaged, f"{what}; check differs after run"
        history, ranking, policies = results(out)
        assert (history, ranking) == expected[:2], f"{what}; the results differ after run"
        assert set(policies) >= set(expected[2]) or "policy is lost" in output, f"{what}; no policy"
        tally["named" if is_named else "harmless"] += 1
        print(f"{what}: {'named' if is_named else 'harmless'}, and the same results", flush=True)
    print(f"all {count} repaired: check named {tally['named']}, {tally['harmless']} were harmless")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--damages", type=int, default=200)
    count = parser.parse_args().damages
    with tempfile.TemporaryDirectory() as scratch, embedded_ray(this_machine()):
        drill(Path(scratch, "optuna"), SPEC, count - count // 4)
        drill(Path(scratch, "pbt"), POPULATION, count // 4)


if __name__ == "__main__":
    main()
