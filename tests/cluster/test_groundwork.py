"""The fork server starts before all else, and a worker starts without it too."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest

from packtune.cluster.embedded import fork_client
from packtune.cluster.embedded.groundwork import CAN_FORK, Groundwork, ray_variables
from tests.helpers import EXAMPLES, wait_for

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="workers are forked only on Linux")

AS_THE_COMMAND = """
import os, sys
import packtune.cli.main
from packtune.cluster.embedded.groundwork import groundwork, head_start, ray_variables

print(sorted({"numpy", "pydantic", "rich.console"} & set(sys.modules)))
os.sched_getaffinity = lambda _: {0, 1}
with head_start():
    early = groundwork()
    import packtune.cli.frontend, packtune.sweeps.driver
    packtune.expand(sys.argv[1])
    print(early.forks.suits(ray_variables()), early.scratch)
"""


def servers(scratch):
    processes = psutil.process_iter(["cmdline"])
    commands = (" ".join(each.info["cmdline"] or ()) for each in processes)
    return [each for each in commands if "fork_server" in each and scratch in each]


def test_the_head_start_comes_before_slow_imports_and_is_of_use_after_them():
    # This process has imported libraries, which have set their variables.
    bare = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    command = [sys.executable, "-c", AS_THE_COMMAND, EXAMPLES / "gpu_env_runners.yaml"]
    slow, suits, scratch = subprocess.check_output(command, text=True, env=bare).split()
    assert (slow, suits) == ("[]", "True")
    assert (os.path.exists(scratch), servers(scratch)) == (False, [])


def test_a_variable_that_is_set_later_replaces_the_server(monkeypatch):
    with contextlib.closing(Groundwork()) as base:
        base.start_forks(ray_variables())
        first = base.forks
        base.start_forks(ray_variables())
        assert base.forks is first
        monkeypatch.setenv("READ_AT_IMPORT", "1")
        base.start_forks(ray_variables())
        assert base.forks is not first
        wait_for(lambda: len(servers(base.scratch)) == 1, 10)


@pytest.mark.parametrize("fate", ["stopped", "killed while importing"])
def test_without_a_server_the_client_becomes_the_script(tmp_path, fate):
    script = tmp_path / "script.py"
    script.write_text("import os, sys; print(os.getpid(), sys.flags.optimize, *sys.argv[1:])")
    with contextlib.closing(Groundwork()) as base:
        base.start_forks(ray_variables())
        if fate == "stopped":
            base.forks.stop_forking()
        command = [sys.executable, "-O", fork_client.__file__, base.forks.address, script, "--a=b"]
        with psutil.Popen(command, stdout=subprocess.PIPE, text=True) as client:
            if fate != "stopped":
                wait_for(lambda: client.net_connections("unix"), 30)
                base.forks.close()
            assert client.communicate(timeout=30)[0].split() == [str(client.pid), "1", "--a=b"]


def test_the_fork_server_imports_early_what_it_is_told_and_still_waits(tmp_path, monkeypatch):
    for name in ("early", "late"):
        (tmp_path / f"{name}.py").write_text(f"open({str(tmp_path / name)!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    with contextlib.closing(Groundwork()) as base:
        base.start_forks(ray_variables())
        base.forks.import_meanwhile(["early"])
        wait_for((tmp_path / "early").exists)
        base.forks.serve(["late"])
        wait_for((tmp_path / "late").exists)
