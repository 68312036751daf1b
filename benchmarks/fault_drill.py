"""Kills the driver or a worker of a 12-run fused sweep at seeded moments, and checks each result.

Every drill must end with exactly 12 runs, no repeated history row, no lost finished run, no
process left over, and the fingerprints of the sweep that nobody disturbed.
"""

import argparse
import contextlib
import json
import random
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from timing import PACKTUNE

import analysis

SPEC = {
    "env": "CartPole-v1",
    "params": {
        "lr": {"grid": [1e-2, 3e-3, 1e-3, 1e-4]},
        "num_gpus": 0,
        "num_envs_per_env_runner": 8,
        "train_batch_size": 512,
        "num_epochs": 4,
        "fcnet_hiddens": [32, 32],
    },
    "seeds": 3,
    "stop": {"steps": 15_000, "reward": 60, "window": 20},
    "packing": {"max_stack": 3},
    "recovery": {"checkpoint_seconds": 0},
}


def launch(spec: Path, out: Path) -> psutil.Popen:
    command = [*PACKTUNE, "run", str(spec), "--out", str(out), "--cpus", "2"]
    return psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def running(out: Path) -> list[dict]:
    records = [json.loads(path.read_text()) for path in out.glob("runs/*.json")]
    return [record for record in records if record["status"] == "running"]


def results(out: Path) -> list[tuple]:
    sweep = analysis.load(out)
    assert list(sweep.runs["status"]) == ["finished"] * 12, sweep.runs[["status", "error"]]
    rows = sweep.history[["run_id", "iteration", "steps", "fingerprint"]]
    assert not rows.duplicated(["run_id", "iteration"]).any()
    return sorted(rows.itertuples(index=False, name=None))


def finished(out: Path) -> set[tuple]:
    if not (out / "sweep.json").exists():
        return set()
    runs = analysis.load(out).runs
    return set(map(tuple, runs[runs["status"] == "finished"][["run_id", "trial_id"]].to_numpy()))


def until_training(driver: psutil.Popen, out: Path) -> None:
    while driver.poll() is None and not running(out):
        time.sleep(0.05)


def drill(spec: Path, out: Path, victim: str, delay: float, from_start: bool) -> str | None:
    """None where the sweep had ended before the moment came."""
    driver = launch(spec, out)
    if not from_start:
        until_training(driver, out)
    time.sleep(delay)
    if victim == "worker":
        until_training(driver, out)
    if driver.poll() is not None or not (from_start or running(out)):
        assert driver.wait() == 0
        return None
    children, busy = driver.children(recursive=True), running(out)
    if victim == "worker":
        pids = {record["actors"][0]["pid"] for record in busy}
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):
            next(child for child in children if child.pid in pids).kill()
        assert driver.wait() == 0
        return f"{len(busy)} runs were under way"
    driver.kill()
    driver.wait()
    alive = psutil.wait_procs(children, timeout=20)[1]
    assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE], alive
    done = finished(out)
    assert launch(spec, out).wait() == 0
    assert done <= finished(out), "a finished run was lost or trained again"
    return f"{len(busy)} runs were under way, {len(done)} had finished"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drills", type=int, default=20)
    moments = random.Random(1)
    with tempfile.TemporaryDirectory() as scratch:
        spec, calm = Path(scratch, "spec.json"), Path(scratch, "calm")
        spec.write_text(json.dumps(SPEC))
        began, driver = time.monotonic(), launch(spec, calm)
        until_training(driver, calm)
        start_up = time.monotonic() - began
        assert driver.wait() == 0
        expected, runs = results(calm), analysis.load(calm).runs
        training = (runs["ended"].max() - runs["started"].min()).total_seconds()
        for number in range(parser.parse_args().drills):
            victim, early = ("driver", "worker")[number % 2], number % 10 == 4
            delay = moments.uniform(0, start_up if early else 0.8 * training)
            out = Path(scratch, str(number))
            while not (outcome := drill(spec, out, victim, delay, early)):
                shutil.rmtree(out)
                delay /= 2
            if results(out) != expected:
                sys.exit(f"drill {number}: the results differ from the undisturbed sweep's")
            phase = "start-up" if early else "training"
            print(f"same bits: {victim} killed {delay:.1f} s into {phase}; {outcome}", flush=True)


if __name__ == "__main__":
    main()
