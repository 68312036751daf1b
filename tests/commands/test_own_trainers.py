"""The command on the user's own trainers: Ctrl-C, a killed driver, `watch`, and the examples."""

import signal
import subprocess

import pytest

import packtune as api
from tests.helpers import EXAMPLES, PACKTUNE, most_at_once, packtune, wait_for
from tests.own_trainers.scripts import is_gone, script, write_spec

WAITS = """
child = subprocess.Popen(["sleep", "600"])
say(5, score=1)
if not os.path.exists("pids"):
    pathlib.Path("pids").write_text(f"{os.getpid()} {child.pid}")
    time.sleep(600)
say(10, score=2)
"""


def has_running_progress(out):
    if not (out / "sweep.backup.json").exists():
        return False
    runs = api.load(out).runs
    return ((runs["status"] == "running") & (runs["steps"] > 0)).any()


def started(*arguments):
    command = [*PACKTUNE, *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.mark.long
def test_ctrl_c_ends_a_scripts_processes_while_watch_follows(tmp_path):
    spec, out = script(tmp_path, WAITS, stop={"steps": 10}), tmp_path / "out"
    with started("run", spec, "--out", out) as driver:
        try:
            wait_for(lambda: has_running_progress(out))
            with started("watch", out) as watcher:
                while "1 running" not in (line := watcher.stdout.readline()):
                    assert line
                assert "50% done, about" in line
                driver.send_signal(signal.SIGINT)
                assert "No driver is at work" in watcher.communicate()[0]
            assert driver.wait() == 130
        finally:
            driver.kill()
    (pids,) = out.glob("work/*/files/pids")
    assert all(map(is_gone, pids.read_text().split()))


@pytest.mark.long
def test_no_process_of_a_script_outlives_a_killed_driver(tmp_path):
    (tmp_path / "loop.sh").write_text("while :; do sleep 77 & echo $! >>pids; sleep 0.2; done")
    spec = write_spec(tmp_path, {"script": {"command": ["sh", "loop.sh"], "score": "score"}})

    def pids():
        return [
            n for each in tmp_path.glob("out/work/*/files/pids") for n in each.read_text().split()
        ]

    with started("run", spec, "--out", tmp_path / "out") as driver:
        try:
            wait_for(lambda: len(pids()) > 25)
        finally:
            driver.kill()
    wait_for(lambda: all(map(is_gone, pids())), 15)


@pytest.mark.parametrize(
    ("name", "rate", "after_the_kill"),
    [
        ("script", "lr", "started again from its first step"),
        ("sb3", "learning_rate", "resumed inexactly"),
        ("two_policies", "lr", "resumed inexactly"),
    ],
)
@pytest.mark.very_long
def test_an_example_ranks_at_a_quarter_share_and_survives_a_kill(
    tmp_path, name, rate, after_the_kill
):
    arguments = ["run", EXAMPLES / "own_trainers" / f"{name}.yaml", "--out", tmp_path, "--cpus", 6]
    arguments += ["--set", "num_gpus=0.25", "--simulate-gpus", 1]
    arguments += ["--set", "recovery.checkpoint_seconds=1"]
    with started(*arguments) as driver:
        try:
            wait_for(lambda: has_running_progress(tmp_path))
            wait_for(lambda: any(tmp_path.glob("checkpoints/*.pickle")))
            wait_for(
                lambda: name != "two_policies" or api.load(tmp_path).runs["iterations"].max() > 1
            )
        finally:
            driver.kill()
    done = packtune(*arguments)
    assert done.returncode == 0, done.stderr
    assert after_the_kill in done.stdout
    sweep = api.load(tmp_path)
    assert sweep.configs[rate].tolist() == sorted(sweep.configs[rate], reverse=True)
    assert ", a clear win" in done.stdout
    assert set(zip(sweep.runs["status"], sweep.runs["gpu_share"], strict=True)) == {
        ("finished", 0.25)
    }
    assert most_at_once(sweep.runs) == 4
    assert sweep.history.groupby("run_id")["steps"].is_monotonic_increasing.all()
