import json
import subprocess

import pytest

import analysis
from tests.helpers import PACKTUNE, packtune, tiny, wait_for


@pytest.mark.very_long
def test_a_seeded_search_is_the_same_on_1_and_2_cores_and_after_a_kill(tmp_path):
    space = {"lr": {"loguniform": [1e-4, 1e-1]}, "lambda": {"one_minus_loguniform": [0.5, 0.99]}}
    search = {"method": "optuna", "samples": 12, "batch": 4}
    search["halving"] = {"factor": 2, "rungs": 2}
    checks = {"confirm_seeds": 2, "finalists": 2}
    spec = tiny(space, seeds=2, search=search, stop={"steps": 2000, "window": 10}, checks=checks)
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))

    def command(name, cpus):
        return ["run", str(path), "--out", str(tmp_path / name), "--cpus", str(cpus)]

    assert packtune(*command("two", 2)).returncode == 0
    with subprocess.Popen([*PACKTUNE, *command("one", 1)], stderr=subprocess.DEVNULL) as driver:
        wait_for((tmp_path / "one" / "search" / "batch-00001.json").exists)
        driver.kill()
    assert not analysis.load(tmp_path / "one").complete
    assert packtune(*command("one", 1)).returncode == 0

    one, two = (analysis.load(tmp_path / name) for name in ("one", "two"))
    same = ["config_id", "status", "pruned_at", "score", "confirmed_score", "steps"]
    assert one.configs[same].equals(two.configs[same])
    assert one.runs["fingerprint"].equals(two.runs["fingerprint"])
    assert dict(two.configs["status"].value_counts()) == {"pruned": 9, "finished": 3}
    assert two.runs["process"].nunique() == 2, "the actors last through rungs and batches"
