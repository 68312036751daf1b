"""A Ray on this machine alone: it listens on loopback and sends nothing out."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from unittest import mock

from packtune.resources.nodes import Node
from packtune.search_spaces.values import GIB
from packtune.sweeps import undertaker
from packtune.sweeps.environment import environment

PRIVATE = {
    # Despite its name, this makes a node's address 127.0.0.1 on every system.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the working folder and build a fresh environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_STARTS_IMPLICITLY = os.environ.get("RAY_ENABLE_AUTO_CONNECT") != "0"
# After this long, Ray is left to wait for its node and to say what went wrong.
_START_SECONDS = 10
_WORKERS = {
    "OMP_NUM_THREADS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "1",
}


@contextlib.contextmanager
def private_start() -> Iterator[None]:
    """Within this, a Ray node that starts stays on the machine.

    A head's API server asks the cloud metadata addresses which cloud it is on, and no setting
    stops it, so that process is not started. Nor is the autoscaler's monitor, which has no work.
    The node's agent runs in its minimal form, with no HTTP or metrics ports.
    """
    with environment(PRIVATE):
        from ray._private import node, ray_constants, utils

        with (
            # Ray reads these when it is imported, which may have been before.
            mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            mock.patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
            mock.patch.object(node.Node, "start_api_server"),
            mock.patch.object(node.Node, "start_monitor"),
            mock.patch.object(utils, "get_dashboard_dependency_error", return_value=ImportError()),
        ):
            yield


@contextlib.contextmanager
def no_implicit_start() -> Iterator[None]:
    """Most Ray calls start a default Ray where none runs. Within this they raise instead."""
    hook, setting = "ray._private.auto_init_hook", "RAY_ENABLE_AUTO_CONNECT"

    def allow(allowed: bool) -> None:
        if hook in sys.modules:
            vars(sys.modules[hook])["enable_auto_connect"] = allowed

    with environment({setting: "0"}), contextlib.ExitStack() as undo:
        undo.callback(allow, _STARTS_IMPLICITLY)
        allow(False)
        yield


@contextlib.contextmanager
def _importing_tune_meanwhile() -> Iterator[None]:
    """`ray.init` starts the node's processes and then looks once a second whether they are up."""
    from ray._private.node import Node as RayNode

    start = RayNode.start_ray_processes

    def start_and_import(node: RayNode) -> None:
        start(node)
        importlib.import_module("ray.tune")
        deadline = time.monotonic() + _START_SECONDS
        while not node.get_gcs_client().get_all_node_info() and time.monotonic() < deadline:
            time.sleep(0.02)

    with mock.patch.object(RayNode, "start_ray_processes", start_and_import):
        yield


@contextlib.contextmanager
def _trials_in_ready_workers() -> Iterator[None]:
    """Tune gives its actors a runtime env to pass on some variables, so none can take a worker that
    Ray has started in advance. These workers have inherited the variables anyway."""
    import ray
    from ray.tune.execution.class_cache import _ActorClassCache

    with mock.patch.object(_ActorClassCache, "get", staticmethod(functools.cache(ray.remote))):
        yield


@contextlib.contextmanager
def embedded_ray(machine: Node) -> Iterator[None]:
    settings = dict(_WORKERS)
    if machine.simulated:
        # Ray grants no more GPUs than this lists, and no real card is touched.
        settings["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(machine.gpus)))
    # Ray's sockets live here, and a socket's path may have only about a hundred bytes.
    scratch = tempfile.mkdtemp(
        prefix="ray-", dir="/tmp" if len(tempfile.gettempdir()) > 24 else None
    )
    # -P keeps this package's folder off the script's import path.
    watcher = [sys.executable, "-P", undertaker.__file__, scratch]
    watching = subprocess.Popen(watcher, stdin=subprocess.PIPE, start_new_session=True)
    with watching, environment(settings), private_start():
        import ray

        own_paths = [p for p in sys.path if not p.startswith((sys.prefix, sys.base_prefix))]
        try:
            with _importing_tune_meanwhile():
                ray.init(
                    address="local",
                    num_cpus=int(machine.cpus),
                    num_gpus=machine.gpus,
                    object_store_memory=min(2 * GIB, (machine.memory or GIB) // 16),
                    include_dashboard=False,
                    job_config=ray.job_config.JobConfig(
                        _py_driver_sys_path=[os.path.abspath(path) for path in reversed(own_paths)]
                    ),
                    _memory=machine.memory,
                    _temp_dir=scratch,
                )
            with _trials_in_ready_workers():
                yield
        finally:
            ray.shutdown()
