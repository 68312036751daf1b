"""Starts packtune's own Ray on this machine. It listens on loopback and sends nothing out."""

import contextlib
import importlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence

from packtune import ray_compat
from packtune.child_processes import hash_seed_variables, start_module
from packtune.cluster.embedded import cleanup
from packtune.hyperparameters.values import GIB
from packtune.process_state import collection_paused, environment
from packtune.resources.machines.nodes import Node

PRIVATE = {
    # Despite its name, this makes a node's address 127.0.0.1 on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder and build a fresh environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_WORKER_VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
    # No dashboard reads these, and gathering them takes time from the trials.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "60000",
}


@contextlib.contextmanager
def private_start() -> Iterator[None]:
    """Make any Ray node that starts in this block bind to loopback and send nothing out."""
    with environment(PRIVATE), ray_compat.nodes_without_outward_services():
        yield


@contextlib.contextmanager
def embedded_ray(machine: Node, needed_later: Sequence[str] = ()) -> Iterator[None]:
    """Run a private Ray with this machine's resources, and end it on leaving.

    This process idles for seconds while Ray starts, so it imports the modules `needed_later` then.
    """

    def import_modules() -> None:
        with collection_paused():
            for name in ("ray.tune", *needed_later):
                importlib.import_module(name)

    settings = _WORKER_VARIABLES | hash_seed_variables()
    if machine.simulated:
        # Ray grants no more GPUs than this lists, and no real card is touched.
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(machine.gpus)))
    # Ray's sockets live here, and a socket's path may have only about a hundred bytes.
    scratch = tempfile.mkdtemp(
        prefix="ray-", dir="/tmp" if len(tempfile.gettempdir()) > 24 else None
    )
    watching = start_module(cleanup.__name__, scratch, stdin=subprocess.PIPE)
    with watching, environment(settings), private_start():
        import ray

        own_paths = [p for p in sys.path if not p.startswith((sys.prefix, sys.base_prefix))]
        try:
            ray_compat.start_local_ray(
                machine.memory,
                scratch,
                [os.path.abspath(path) for path in own_paths],
                meanwhile=import_modules,
                num_cpus=int(machine.cpus),
                num_gpus=machine.gpus,
                object_store_memory=min(2 * GIB, (machine.memory or GIB) // 16),
                include_dashboard=False,
            )
            with ray_compat.trials_without_runtime_env():
                yield
        finally:
            ray.shutdown()
