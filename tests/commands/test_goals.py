"""Goal envs through the command: a sweep that is killed, and `tune`."""

import json
import subprocess

import psutil
import pytest

import analysis
from tests.helpers import EXAMPLES, PACKTUNE, fingerprints, packtune, tiny_replay, train, wait_for

pytestmark = pytest.mark.very_long


def test_a_hindsight_sweep_that_is_killed_ends_in_the_same_bits(tmp_path):
    params = {"her": True, "replay_capacity": 1500}
    spec = tiny_replay("SAC", params, env="PointMaze_UMaze-v3", seeds=2, stop={"iterations": 400})
    spec["recovery"] = {"checkpoint_seconds": 0.3}
    path, out = tmp_path / "maze.json", tmp_path / "killed"
    path.write_text(json.dumps(spec))
    driver = psutil.Popen([*PACKTUNE, "run", path, "--out", out], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: any(out.glob("checkpoints/*.replay/[1-9]*.pickle")))
        orphans = driver.children(recursive=True)
    finally:
        driver.kill()
    assert not psutil.wait_procs(orphans, timeout=60)[1]
    assert 0 < analysis.load(out).runs["iterations"].max() < 400

    done = packtune("run", path, "--out", out)
    assert done.returncode == 0, done.stderr
    resumed = analysis.load(out)
    assert "exactly" in set(resumed.runs["resumed"])
    assert fingerprints(resumed) == fingerprints(train(spec, tmp_path / "undisturbed"))


def test_tune_solves_bit_flipping_by_itself(tmp_path):
    env = f"{EXAMPLES}/goals/bit_flipping.py:BitFlipping"
    call = "tune", env, "--seconds", 90, "--set", "env_config.bits=10", "--out", tmp_path
    done = packtune(*call)
    assert done.returncode == 0, done.stderr
    runs = analysis.load(tmp_path).runs
    assert (set(runs["algorithm"]), set(runs["her"])) == ({"DQN"}, {True})
    assert runs["evaluation.is_success"].max() > 0.9
    assert "other arguments" in packtune(*call, "--algorithm", "PPO").stderr
