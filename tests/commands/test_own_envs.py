"""People's envs in whole sweeps, each with a driver and a Ray of its own."""

import json
import subprocess
import sys

import psutil
import pytest

import analysis
from tests.helpers import PACKTUNE, fingerprints, packtune, tiny, train, wait_for

pytestmark = pytest.mark.long


@pytest.mark.parametrize("processes", [0, 2])
@pytest.mark.very_long
def test_a_hopper_run_that_is_killed_and_resumed_ends_in_the_same_bits(tmp_path, processes):
    params = {"normalize_observations": True, "normalize_rewards": True}
    spec = tiny(params, env="Hopper-v5", seeds=2, stop={"iterations": 400})
    spec["recovery"] = {"checkpoint_seconds": 1}
    path, out = tmp_path / "hopper.json", tmp_path / "killed"
    path.write_text(json.dumps(spec))
    options = ["run", path, "--out", out, "--cpus", "3", "--set", f"num_env_processes={processes}"]

    driver = psutil.Popen([*PACKTUNE, *options], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: len(list(out.glob("checkpoints/*.pickle"))) == 2)
        orphans = driver.children(recursive=True)
    finally:
        driver.kill()
    assert not psutil.wait_procs(orphans, timeout=60)[1]
    assert 0 < analysis.load(out).runs["iterations"].max() < 400

    done = packtune(*options)
    assert done.returncode == 0, done.stderr
    resumed, whole = analysis.load(out), train(spec, tmp_path / "undisturbed")
    assert set(resumed.runs["resumed"]) == {"exactly"}
    assert fingerprints(resumed) == fingerprints(whole)


NOTEBOOK = """
import json, sys, gymnasium as gym, numpy as np, packtune

PRIZE = 3.0

class Pays(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), PRIZE, True, False, {}

def doubled():
    return gym.wrappers.TransformReward(Pays(), lambda reward: 2 * reward)

spec = json.loads(sys.argv[1])
for name, env in {"class": Pays, "factory": doubled}.items():
    for iterations in (2, 3):
        given = spec | {"env": env, "stop": {"iterations": iterations}}
        runs = packtune.run(given, f"{sys.argv[2]}/{name}", cpus=3).runs
    print(name, *runs[["iterations", "resumed", "score"]].iloc[0])
"""


@pytest.mark.parametrize("processes", [0, 2])
def test_a_class_or_factory_that_has_no_file_trains_and_extends(tmp_path, processes):
    """As in a notebook, no other process can import what `python -c` defines."""
    spec = json.dumps(tiny({"num_env_processes": processes}))
    command = [sys.executable, "-c", NOTEBOOK, spec, tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=280)
    assert done.stdout.splitlines() == ["class 3 exactly 3.0", "factory 3 exactly 3.0"], done.stderr
