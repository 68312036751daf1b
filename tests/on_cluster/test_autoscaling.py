"""Sweeps on a cluster that starts with no workers, under Ray's own autoscaler."""

import contextlib
import json
import subprocess
import tempfile

import psutil
import pytest

import analysis
from tests.helpers import PACKTUNE, packtune, probe, tiny, wait_for
from tests.on_cluster.autoscaled import AutoscaledCluster

pytestmark = pytest.mark.very_long


@contextlib.contextmanager
def autoscaled(version, **groups):
    with tempfile.TemporaryDirectory(dir="/tmp") as home:
        cluster = AutoscaledCluster(home)
        try:
            cluster.start(version, groups)
            yield cluster
        finally:
            cluster.close()


def run_command(tmp_path, cluster, spec):
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))
    options = ["--out", tmp_path / "out", "--address", cluster.address, "--simulate-gpus", 1]
    return list(map(str, ["run", path, *options]))


def test_v2_adds_gpu_nodes_and_replaces_those_that_are_lost(tmp_path):
    """The share is left open, so the GPU group is preferred."""
    gate, memory = tmp_path / "gate", {"memory": 2**33}
    spec = tiny(env=probe("Gated"), env_config={"gate": str(gate)}, stop={"iterations": 1})
    del spec["params"]["num_gpus"]
    groups = {"cpu": ({"CPU": 1} | memory, 1), "gpu": ({"CPU": 1, "GPU": 1} | memory, 1)}
    with autoscaled(2, **groups) as cluster:
        command = [*PACKTUNE, *run_command(tmp_path, cluster, spec)]
        with subprocess.Popen(command, env=cluster.env) as driver:
            try:
                records = tmp_path / "out" / "runs"
                wait_for(lambda: any(records.glob("*.json")) or driver.poll(), seconds=300)
                assert driver.poll() is None
                assert cluster.listening_addresses() == {"127.0.0.1"}
                (only,) = cluster.raylets()
                for process in [only, *only.children(recursive=True)]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                gate.touch()
                assert driver.wait(300) == 0
            finally:
                driver.kill()
    (run,) = analysis.load(tmp_path / "out").runs.itertuples()
    assert (run.status, run.gpu_ids) == ("finished", (0,))
    assert run.notes == ("retried after its worker died",)


def test_v1_adds_cpu_nodes_and_what_no_group_fits_is_refused(tmp_path):
    """This group declares no memory, and has no GPU for the runs that would take one."""
    with autoscaled(1, cpu=({"CPU": 1}, 2)) as cluster:
        done = packtune(*run_command(tmp_path, cluster, tiny({"num_gpus": 1})), env=cluster.env)
        assert (done.returncode, cluster.raylets()) == (2, []), done.stderr
        assert "the autoscaler added no node that fits" in done.stderr
        assert "a trial can never be placed" in done.stderr

        spec = tiny(seeds=3, stop={"iterations": 1})
        del spec["params"]["num_gpus"]
        done = packtune(*run_command(tmp_path, cluster, spec), env=cluster.env)
        assert done.returncode == 0, done.stderr
        assert len(cluster.raylets()) == 2
        assert cluster.listening_addresses() == {"127.0.0.1"}
    assert list(analysis.load(tmp_path / "out").runs["status"]) == ["finished"] * 3
