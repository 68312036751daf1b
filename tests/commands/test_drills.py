"""The first rounds of the drills in benchmarks/, which include each kind of fault."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.very_long


def drill(name, *options):
    command = [sys.executable, ROOT / "benchmarks" / name, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1500)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_sweep_that_is_killed_paused_and_signalled_ends_in_the_same_bits():
    assert "after 10 blows" in drill("fault_drill.py", "--drills", "10")


def test_a_damaged_sweep_is_named_and_repaired():
    output = drill("damage_drill.py", "--damages", "24")
    assert ("all 18 repaired" in output, "all 6 repaired" in output) == (True, True)


def test_the_gpu_check_runs_a_part_under_a_logical_gpu(tmp_path):
    drill("gpu_check.py", "--simulate", "--only", "greedy", "--out", tmp_path / "result.json")
    (part,) = json.loads((tmp_path / "result.json").read_text())["parts"].values()
    assert part["outcome"] == "simulated"
