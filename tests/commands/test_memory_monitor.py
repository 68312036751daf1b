"""Ray's own memory monitor ends workers while they train."""

import json
import os

import pytest

import analysis
from tests.helpers import packtune, tiny


@pytest.mark.very_long
def test_an_eviction_ends_a_trial_and_not_the_sweep(tmp_path):
    """At every look of the monitor, the node is over its threshold."""
    monitor = {"RAY_memory_usage_threshold": "0.0001", "RAY_min_memory_free_bytes": "-1"}
    monitor["RAY_memory_monitor_refresh_ms"] = "20000"
    spec = tiny(stop={"iterations": 10**6}, recovery={"retries": 1})
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))
    done = packtune("run", path, "--out", tmp_path / "out", "--cpus", 1, env=os.environ | monitor)
    assert "Traceback" not in done.stderr
    run = analysis.load(tmp_path / "out").runs.iloc[0]
    assert (run["status"], run["notes"]) == ("failed", ("retried after its worker died",))
    assert run["error"] == "Ray killed its worker because the node ran out of memory"
