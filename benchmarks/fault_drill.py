"""Strikes a 12-run fused sweep at seeded moments, again and again, until it gets to its end.

The blows are SIGKILL for the driver, a worker, the raylet and the GCS; SIGTERM, Ctrl-C and SIGKILL
in the first seconds; and a pause of the driver past its lease. After each, the driver must have the
right exit status, no finished run may be lost, and no process may be left. Each sweep must end with
the history of one that nobody disturbed.
"""

import argparse
import contextlib
import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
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
    "stop": {"steps": 30_000, "reward": 150, "window": 20},
    "packing": {"max_stack": 3},
    "recovery": {"checkpoint_seconds": 0},
}
# The command as it runs on a file system that has no locks, such as Lustre.
WITHOUT_FLOCK = """
import errno, fcntl
from packtune.__main__ import main

def refuse(file, operation, flock=fcntl.flock):
    if str(getattr(file, "name", "")).endswith("driver.lock"):
        raise OSError(errno.ENOSYS, "Function not implemented")
    flock(file, operation)

fcntl.flock = refuse
main()
"""
PR_SET_CHILD_SUBREAPER = 36
PATIENCE_SECONDS = 120


class Ended(Exception):
    """The sweep got to its end before the blow could fall."""


def wait_for(condition: Callable[[], object], what: object) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


def living_processes() -> list[psutil.Process]:
    """All that the drill has started. As a subreaper, it stays the parent of orphans too."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [process] if process.status() != psutil.STATUS_ZOMBIE else []
    return found


class Driver:
    """One `packtune run`, in a process group of its own."""

    def __init__(self, out: Path, has_flock: bool = True) -> None:
        command = PACKTUNE if has_flock else [sys.executable, "-c", WITHOUT_FLOCK]
        options = ["run", str(out.parent / "spec.json"), "--out", str(out), "--cpus", "2"]
        self.out, self._output = out, tempfile.TemporaryFile()  # noqa: SIM115
        self._popen = subprocess.Popen(
            [*command, *options], stdout=self._output, stderr=self._output, process_group=0
        )
        self.process = psutil.Process(self._popen.pid)

    def busy_workers(self) -> list[psutil.Process]:
        if self._popen.poll() is not None:
            raise Ended
        records = [json.loads(path.read_text()) for path in self.out.glob("runs/*.json")]
        pids = {each["actors"][0]["pid"] for each in records if each["status"] == "running"}
        with contextlib.suppress(psutil.Error):
            return [each for each in self.process.children(recursive=True) if each.pid in pids]
        return []

    def train_for(self, seconds: float) -> psutil.Process:
        """Let the sweep train, and return a worker that still does."""
        wait_for(self.busy_workers, "training to start")
        time.sleep(seconds)
        found = []
        wait_for(lambda: found.extend(self.busy_workers()) or found, "a worker")
        return found[0]

    def expect(self, status: int, message: str = "") -> None:
        found = self._popen.wait(PATIENCE_SECONDS)
        self._output.seek(0)
        output = self._output.read().decode()
        assert (found, message in output) == (status, True), f"exit status {found}:\n{output}"
        assert "Traceback" not in output, output


class Target:
    """A sweep folder, and the driver that is at work in it, if any."""

    def __init__(self, out: Path) -> None:
        self.out, self._driver, self._finished = out, None, set()

    @property
    def driver(self) -> Driver:
        self._driver = self._driver or Driver(self.out)
        return self._driver

    def expect_end(self, status: int, message: str = "") -> None:
        self.driver.expect(status, message)
        self._driver = None
        wait_for(lambda: not living_processes(), "Ray's processes to end")
        if (self.out / "sweep.json").exists():
            runs = analysis.load(self.out).runs.query("status == 'finished'")
            finished = set(zip(runs["run_id"], runs["trial_id"], strict=True))
            assert self._finished <= finished, "a finished run was lost or trained again"
            self._finished = finished

    def finish(self) -> list[tuple]:
        """Let the sweep end, and return its history."""
        self.expect_end(0, "PASS  runs: 12 finished")
        rows = analysis.load(self.out).history[["run_id", "iteration", "steps", "fingerprint"]]
        return sorted(rows.itertuples(index=False, name=None))

    def kill_driver(self, delay: float) -> None:
        self.driver.train_for(delay)
        self.driver.process.kill()
        self.expect_end(-signal.SIGKILL)

    def kill_worker(self, delay: float) -> None:
        worker = self.driver.train_for(delay)
        worker.kill()
        psutil.wait_procs([worker], timeout=10)

    def kill_in_ray(self, name: str, delay: float) -> None:
        self.driver.train_for(delay)
        next(each for each in self.driver.process.children() if each.name() == name).kill()
        self.expect_end(1, f"Ray's {name} was killed by SIGKILL")

    def signal_at_start(self, number: int, to_group: bool, delay: float) -> None:
        if self._driver:
            raise Ended
        pid = self.driver.process.pid
        time.sleep(delay)
        if is_complete(self.out):
            raise Ended
        (os.killpg if to_group else os.kill)(pid, number)
        self.expect_end(-signal.SIGKILL if number == signal.SIGKILL else 130)

    def pause_past_lease(self, delay: float) -> None:
        if self._driver:
            raise Ended
        self._driver = paused = Driver(self.out, has_flock=False)
        paused.train_for(delay)
        paused.process.suspend()
        self._driver = successor = Driver(self.out, has_flock=False)
        with contextlib.suppress(Ended):
            successor.train_for(delay)
        # The successor is held still in its turn, so that any change would be the old driver's.
        held = []
        with contextlib.suppress(psutil.Error):
            held = [successor.process, *successor.process.children(recursive=True)]
        signal_all([each for each in held if is_a_writer(each, successor)], signal.SIGSTOP)
        before = self._files()
        paused.process.resume()
        paused.expect(1, "this driver no longer holds")
        assert self._files() == before, "the paused driver went on writing"
        signal_all(held, signal.SIGCONT)

    def _files(self) -> dict[Path, bytes]:
        time.sleep(0.2)
        return {path: path.read_bytes() for path in self.out.rglob("*") if path.is_file()}


def is_complete(out: Path) -> bool:
    manifest = out / "sweep.json"
    return manifest.exists() and json.loads(manifest.read_text())["complete"]


def is_a_writer(process: psutil.Process, driver: Driver) -> bool:
    with contextlib.suppress(psutil.Error):
        return process == driver.process or process.name().startswith("ray::Sweep")
    return False


def signal_all(processes: list[psutil.Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


# Each takes the target, a delay into training and a delay into start-up. A driver that outlives one
# blow gets the next, so those that need a new driver follow those that end one.
BLOWS: list[tuple[str, Callable[[Target, float, float], None]]] = [
    ("SIGTERM at start-up", lambda t, _, early: t.signal_at_start(signal.SIGTERM, False, early)),
    ("driver killed", lambda t, late, _: t.kill_driver(late)),
    ("Ctrl-C at start-up", lambda t, _, early: t.signal_at_start(signal.SIGINT, True, early)),
    ("worker killed", lambda t, late, _: t.kill_worker(late)),
    ("raylet killed", lambda t, late, _: t.kill_in_ray("raylet", late)),
    ("driver paused", lambda t, late, _: t.pause_past_lease(late)),
    ("worker killed", lambda t, late, _: t.kill_worker(late)),
    ("GCS killed", lambda t, late, _: t.kill_in_ray("gcs_server", late)),
    ("SIGKILL at start-up", lambda t, _, early: t.signal_at_start(signal.SIGKILL, False, early)),
    ("group's SIGTERM at start-up", lambda t, _, e: t.signal_at_start(signal.SIGTERM, True, e)),
]


def drill(scratch: Path, blows: range) -> None:
    (scratch / "spec.json").write_text(json.dumps(SPEC))
    began, calm = time.monotonic(), Target(scratch / "calm")
    calm.driver.train_for(0)
    start_up, expected = time.monotonic() - began, calm.finish()
    runs = analysis.load(calm.out).runs
    training = (runs["ended"].max() - runs["started"].min()).total_seconds()
    target, sweeps, tally = Target(scratch / "0"), 1, Counter()
    for number in blows:
        name, blow = BLOWS[number % len(BLOWS)]
        moments = random.Random(number)
        # Python itself needs a moment before any program can catch a signal.
        late, early = moments.uniform(0, training / 4), moments.uniform(0.15, start_up)
        while True:
            try:
                blow(target, late, early)
                break
            except Ended:
                assert target.finish() == expected, f"sweep {sweeps} ended with other results"
                target, sweeps = Target(scratch / str(sweeps)), sweeps + 1
        tally[name] += 1
        print(f"{number}: {name}, after {early if 'start' in name else late:.1f} s", flush=True)
    assert target.finish() == expected, f"sweep {sweeps} ended with other results"
    print(f"same bits in {sweeps} sweeps after {tally.total()} blows: {dict(tally)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--drills", type=int, default=100, help="how many blows")
    parser.add_argument("--first", type=int, default=0, help="the number of the first blow")
    arguments = parser.parse_args()
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    with tempfile.TemporaryDirectory() as scratch:
        try:
            drill(Path(scratch), range(arguments.first, arguments.first + arguments.drills))
        finally:
            signal_all(living_processes(), signal.SIGKILL)


if __name__ == "__main__":
    main()
