"""The embedded Ray's workers are forks that have imported already, and are else like new ones."""

import os
import random
import signal
import stat
import sys
from pathlib import Path

import psutil
import pytest
import ray

from packtune.cluster.embedded.groundwork import CAN_FORK

pytestmark = pytest.mark.skipif(not CAN_FORK, reason="workers are forked only on Linux")


def workers(count, **options):
    """What each of so many new actors says of its process."""

    @ray.remote(num_cpus=0)
    class Witness:
        def facts(self):
            modules = set(sys.modules)
            with open("/proc/self/oom_score_adj") as score:
                inherited = {
                    "oom score": score.read(),
                    "leads its group": os.getpgid(0) == os.getpid(),
                    "session": os.getsid(0),
                    "blocked": signal.pthread_sigmask(signal.SIG_BLOCK, ()),
                    "children": signal.getsignal(signal.SIGCHLD),
                    "folder": os.getcwd(),
                    "files": psutil.Process().rlimit(psutil.RLIMIT_NOFILE),
                    "variables": [os.environ.get(n) for n in ("RAY_RAYLET_PID", "PYTHONPATH")],
                    "hash": hash("a string"),
                }
            return modules, inherited, os.environ.get("ASKED_FOR")

        def draws(self):
            import numpy as np
            import torch

            from packtune.worker import training

            ids = ray.WorkerID.from_random().hex(), training._PROCESS
            return random.random(), np.random.random(), torch.rand(2).tolist(), *ids

    return [Witness.options(**options).remote() for _ in range(count)]


def test_no_other_user_can_reach_the_sockets():
    raylet = Path(ray.nodes()[0]["RayletSocketName"])
    (scratch,) = (each for each in raylet.parents if (each / "forks").is_socket())
    assert stat.S_IMODE(scratch.stat().st_mode) == 0o700


def test_a_fork_has_imported_and_a_worker_with_a_runtime_env_is_new_but_alike():
    (fork,), (new,) = workers(1), workers(1, runtime_env={"env_vars": {"ASKED_FOR": "this"}})
    forked, started = ray.get([fork.facts.remote(), new.facts.remote()], timeout=120)
    slow = {"torch", "ray.tune", "packtune.engines.fused.stack", "packtune.worker.training"}
    assert (slow - forked[0], slow & started[0]) == (set(), set())
    assert forked[1] == started[1]
    assert (forked[2], started[2]) == (None, "this")


def test_forks_share_no_random_numbers():
    pair = workers(2)
    first, second = ray.get([each.draws.remote() for each in pair], timeout=120)
    assert [one for one, other in zip(first, second, strict=True) if one == other] == []
