import subprocess
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.long
def test_a_killed_driver_and_a_killed_worker_end_in_the_same_bits():
    command = [sys.executable, ROOT / "benchmarks" / "fault_drill.py", "--drills", "2"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=500)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("runs were under way") == 2
