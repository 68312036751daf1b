"""A program that was written against the first release still runs, and trains the same bits."""

import subprocess
import sys

import pytest

from tests.helpers import DATA, ROOT

PROGRAM = DATA / "release-1" / "program.py"
RELEASE_1 = "8c3d649"
pytestmark = pytest.mark.own_ray


def run_script(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("part", ["python", pytest.param("commands", marks=pytest.mark.long)])
def test_the_pinned_program_runs(tmp_path, part):
    run_script("-B", PROGRAM, part, cwd=tmp_path)
    assert list(tmp_path.glob("*/policy.safetensors"))


@pytest.mark.very_long
def test_fresh_fingerprints_are_the_releases():
    if subprocess.run(["git", "-C", ROOT, "cat-file", "-e", RELEASE_1]).returncode:
        pytest.skip("needs a clone with its history")
    lines = run_script(ROOT / "benchmarks" / "compare_commits.py", RELEASE_1).splitlines()
    assert lines
    assert all(line.endswith("runs equal") for line in lines)
