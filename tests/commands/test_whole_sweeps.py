"""A newcomer's first sweep, and an off-policy one that is killed, through the command."""

import json
import subprocess

import psutil
import pytest

import analysis
from tests.helpers import PACKTUNE, fingerprints, packtune, tiny_replay, train, wait_for

pytestmark = pytest.mark.very_long


def test_the_spec_that_init_prints_learns_unedited(tmp_path):
    (tmp_path / "s.yaml").write_text(packtune("init", "Acrobot-v1").stdout)
    done = packtune("run", "s.yaml", cwd=tmp_path)
    assert (done.returncode, "hint" in done.stderr) == (0, False), done.stderr
    assert analysis.load(tmp_path / "results" / "s").configs["score"].max() > -100


def test_a_sac_sweep_that_is_killed_ends_in_the_same_bits_and_its_damage_is_named(tmp_path):
    spec = tiny_replay("SAC", {"replay_capacity": 3000}, seeds=2, stop={"iterations": 1500})
    spec["recovery"] = {"checkpoint_seconds": 0.3}
    path, out = tmp_path / "sac.json", tmp_path / "killed"
    path.write_text(json.dumps(spec))
    driver = psutil.Popen([*PACKTUNE, "run", path, "--out", out], stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: any(out.glob("checkpoints/*.replay/[1-9]*.pickle")))
        orphans = driver.children(recursive=True)
    finally:
        driver.kill()
    assert not psutil.wait_procs(orphans, timeout=60)[1]
    assert packtune("run", path, "--out", out, "--set", "checks.reruns=1").returncode == 0
    resumed = analysis.load(out)
    assert "exactly" in set(resumed.runs["resumed"])
    assert fingerprints(resumed) == fingerprints(train(spec, tmp_path / "undisturbed"))
    assert "critic_loss" in packtune("report", out, "--format", "csv", "--frame", "history").stdout

    part = min(out.glob("checkpoints/*-0.replay/*"))
    part.write_bytes(part.read_bytes()[:-5] + bytes(5))
    checked = packtune("check", out)
    assert (checked.returncode, part.name in checked.stdout) == (1, True)
