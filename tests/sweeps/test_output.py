"""A sweep that a program runs takes its own output, and none of the program's."""

import os
import subprocess
import sys
import threading

import pytest

import packtune
from packtune.output import output_to
from tests.helpers import tiny

NOISY = """
import os, sys, threading
from gymnasium.envs.classic_control import CartPoleEnv

def speak():
    print("a thread's line")
    print("a thread's warning", file=sys.stderr)
    os.write(1, b"a native line\\n")

class Noisy(CartPoleEnv):
    def __init__(self):
        super().__init__()
        print("the env's line")
        (thread := threading.Thread(target=speak)).start()
        thread.join()
"""


@pytest.mark.usefixtures("without_ray")
def test_other_threads_keep_their_output(tmp_path, capfd):
    (tmp_path / "noisy.py").write_text(NOISY)
    streams = sys.stdout, sys.stderr
    packtune.run(tiny(env=f"{tmp_path}/noisy.py:Noisy"), tmp_path / "out")
    (out, err), log = capfd.readouterr(), (tmp_path / "out" / "ray.log").read_text()
    builds = err.count("the env's line") + log.count("the env's line")
    assert set(log.splitlines()) == {"the env's line"}
    assert sorted(out.splitlines()) == ["a native line"] * builds + ["a thread's line"] * builds
    assert err.count("a thread's warning") == builds
    assert (sys.stdout, sys.stderr) == streams


def test_a_logger_that_one_sweep_set_up_writes_to_the_next_ones_log(tmp_path):
    with (tmp_path / "first").open("w") as file, output_to(file):
        handlers_stream = sys.stderr
    with (tmp_path / "second").open("w") as file, output_to(file):
        handlers_stream.write("a line")
    assert (tmp_path / "second").read_text() == "a line"


def test_rays_logger_follows_though_the_program_imported_ray_first(tmp_path):
    script = (
        "import logging, ray\nfrom packtune.output import output_to\n"
        "warn = logging.getLogger('ray.tune').warning\n"
        "with open('log', 'w') as file, output_to(file):\n    warn('during')\n"
        "warn('after')"
    )
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    lines = [text.splitlines() for text in ((tmp_path / "log").read_bytes(), done.stderr)]
    assert [[line.split()[-1] for line in each] for each in lines] == [[b"during"], [b"after"]]


def test_two_sweeps_in_two_threads_keep_their_logs_apart_in_any_order(tmp_path, capfd):
    stdout, entered, left = sys.stdout, threading.Event(), threading.Event()

    def second():
        with (tmp_path / "second").open("w") as file, output_to(file):
            entered.set()
            left.wait()
            print("second")

    with (tmp_path / "first").open("w") as file, output_to(file, with_rays_threads=True):
        (thread := threading.Thread(target=second)).start()
        entered.wait()
        print("first")
        (rays := threading.Thread(target=print, args=["worker"], name="ray_print_logs")).start()
        rays.join()
    print("screen")
    left.set()
    thread.join()
    logs = [(tmp_path / name).read_text().split() for name in sorted(os.listdir(tmp_path))]
    assert (logs, capfd.readouterr().out, sys.stdout) == (
        [["first", "worker"], ["second"]],
        "screen\n",
        stdout,
    )
