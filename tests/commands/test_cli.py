"""The command in its own process, with its own Ray."""

import csv
import ipaddress
import json
import os
import pty
import signal
import subprocess
import sys

import psutil
import pytest

import analysis
from tests.helpers import EXAMPLES, PACKTUNE, packtune, probe, tiny, train, wait_for


def write(tmp_path, spec):
    path = tmp_path / "my spec.json"
    path.write_text(json.dumps(spec))
    return path


def test_plan_for_a_described_cluster():
    options = [
        "--gpus",
        4,
        "--cpus",
        64,
        "--nodes",
        2,
        "--set",
        "num_gpus=0.15",
        "--set",
        "seeds=24",
    ]
    plan = json.loads(packtune("plan", EXAMPLES / "cartpole.yaml", *options, "--json").stdout)
    expected = {
        "configs": 4,
        "runs": 96,
        "trials": 48,
        "concurrent_trials": 48,
        "limited_by": "GPU",
    }
    assert expected.items() <= plan.items()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--set", "gama=1"], "did you mean 'gamma'"),
        (["--set", "num_gpus=0.25"], "--simulate-gpus"),
        (["--cpus", "0"], "--cpus"),
        (["--out", "/dev/null/out"], "/dev/null/out"),
    ],
)
@pytest.mark.long_except("options0-did you mean 'gamma'")
def test_bad_input_exits_2_and_starts_nothing(tmp_path, options, message):
    no_cards = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = packtune(
        "run", write(tmp_path, tiny()), "--out", tmp_path / "out", *options, env=no_cards
    )
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "out").exists()


def test_run_check_and_report(tmp_path):
    spec = tiny({"lr": {"grid": [1e-3, 1e-2]}, "num_gpus": 0.25}, checks={"reward": 1e6})
    spec, out = write(tmp_path, spec | {"stop": {"iterations": 3, "window": 5}}), tmp_path / "out"
    options = ["--out", out, "--simulate-gpus", 2]
    missed = packtune("run", spec, *options)
    assert missed.returncode == packtune("check", out).returncode == 1
    assert "with simulated GPUs" in missed.stdout
    assert "FAIL  reward" in missed.stdout
    assert [line for line in missed.stderr.splitlines() if not line.startswith("[")] == []
    assert "Started a local Ray" in (out / "ray.log").read_text()
    assert sorted(analysis.load(out).runs["gpu_ids"]) == [(0,), (1,)], "spread over both cards"

    assert packtune("run", spec, *options, "--set", "checks.reward=1").returncode == 0
    rows = list(csv.DictReader(packtune("report", out, "--format", "csv").stdout.splitlines()))
    data = json.loads(packtune("report", out, "--format", "json").stdout)
    assert [row["config_id"] for row in rows] == [each["config_id"] for each in data["configs"]]
    assert (len(rows), data["simulated"]) == (2, True)


@pytest.mark.long
def test_verify_on_a_folder_that_has_moved(tmp_path):
    out = tmp_path / "out"
    train(tiny(seeds=2), out)
    verified = packtune("verify", out.rename(tmp_path / "moved"), "--cpus", 1)
    assert (verified.returncode, verified.stdout[:20]) == (0, "PASS  reruns: 2 of 2")


PROGRAM = """
import json, sys, threading, time, psutil, packtune
from pathlib import Path
spec, out = json.loads(sys.argv[1]), Path(sys.argv[2])

def kill_the_raylet():
    while not any(out.glob("runs/*.json")):
        time.sleep(0.05)
    print("a thread speaks")
    next(each for each in psutil.Process().children() if each.name() == "raylet").kill()

threading.Thread(target=kill_the_raylet).start()
try:
    packtune.run(spec, out, cpus=1, overrides=["stop.iterations=100000"])
except packtune.SweepError as error:
    print(error)
stop = f"stop.iterations={packtune.load(out).runs['iterations'].item() + 2}"
print(packtune.run(spec, out, cpus=1, overrides=[stop]).complete)
"""


@pytest.mark.long
def test_a_program_whose_raylet_dies_gets_the_cause_and_can_resume(tmp_path):
    command = [sys.executable, "-c", PROGRAM, json.dumps(tiny()), tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    thread, cause, complete = done.stdout.splitlines()
    assert (thread, cause[:34], complete) == (
        "a thread speaks",
        "Ray's raylet was killed by SIGKILL",
        "True",
    )
    assert all(line.startswith("[") for line in done.stderr.splitlines()), done.stderr


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


@pytest.mark.parametrize(
    "stop", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.long)]
)
def test_a_live_sweep_stays_private_refuses_a_second_driver_and_stops_cleanly(tmp_path, stop):
    spec = write(tmp_path, tiny(env=probe("Slow"), stop={"iterations": 10_000}))
    out, (reader, terminal) = tmp_path / "out", pty.openpty()
    driver = psutil.Popen(
        [*PACKTUNE, "run", str(spec), "--out", str(out)],
        stdout=subprocess.DEVNULL,
        stderr=terminal,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "300"},
        start_new_session=True,
    )
    os.close(terminal)
    screen = subprocess.Popen(
        ["cat"], stdin=reader, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    )
    try:
        wait_for(lambda: any(out.glob("runs/*.json")) and len(analysis.load(out).history))
        processes = [driver, *driver.children(recursive=True)]
        sockets = [each for process in processes for each in process.net_connections("inet")]
        assert sum(each.status == "LISTEN" for each in sockets) >= 4
        assert all(is_loopback(end) for each in sockets for end in (each.laddr, each.raddr) if end)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in processes)

        second = packtune("run", spec, "--out", out)
        assert (second.returncode, f"in use by process {driver.pid}" in second.stderr) == (2, True)
        report = packtune("report", out).stdout
        assert ("RUNNING  runs: 1 running" in report, "FAIL" in report) == (True, False)
        # A terminal sends Ctrl-C to the whole group.
        (os.killpg if stop == signal.SIGINT else os.kill)(driver.pid, stop)
        assert driver.wait(60) == 130
    finally:
        if driver.poll() is None:
            driver.kill()
    shown = screen.communicate(timeout=30)[0].decode()
    assert "mean score" in shown
    assert f"packtune run '{spec}' --out {out}" in shown
    assert not psutil.wait_procs(processes[1:], timeout=15)[1]
    assert len(list(out.glob("checkpoints/*.pickle"))) == 1
