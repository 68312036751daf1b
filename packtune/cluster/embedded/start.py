"""Starts packtune's own Ray on this machine. By default it listens on loopback alone.

It sends nothing out.
"""

import contextlib
import importlib
import socket
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from packtune import ray_compat
from packtune.cluster.embedded.groundwork import (
    PRIVATE,
    ForkServer,
    Groundwork,
    groundwork,
    own_import_path,
    ray_variables,
)
from packtune.hyperparameters.values import GIB, MIB
from packtune.output import owns_process
from packtune.process_state import collection_paused, environment, importing, in_slurm_job
from packtune.resources.machines.nodes import Node, has_real_gpus

_FORK_CLIENT, _DORMANT, _STEADFAST = (
    str(Path(__file__).absolute().with_name(f"{name}.py"))
    for name in ("fork_client", "dormant", "steadfast")
)
_SMALLEST_OBJECT_STORE = 80 * MIB
_JAX_AT_A_FORK = r"os\.fork\(\) was called"


@contextlib.contextmanager
def private_start() -> Iterator[None]:
    """Make any Ray node that starts in this block bind to loopback and send nothing out."""
    with environment(PRIVATE), ray_compat.nodes_without_outward_services():
        yield


@contextlib.contextmanager
def embedded_ray(
    machine: Node,
    needed_later: Sequence[str] = (),
    trial_imports: Sequence[str] = (),
    host: str | None = None,
) -> Iterator[Groundwork]:
    """Run a private Ray with this machine's resources, and end it on leaving.

    This process idles while Ray starts, so it imports the modules `needed_later` then. The workers
    are forked from a process that has imported the `trial_imports`. Only at a `host`, which is an
    address of this machine, can other machines reach it.
    """

    def import_modules() -> None:
        with _quickly():
            for name in ("ray.tune", *needed_later):
                importlib.import_module(name)

    with _ready_for_a_node(machine, trial_imports, host) as (base, setup):
        import ray

        # Ray's children run a new program at once, so JAX's threads cannot block them.
        warnings.filterwarnings("ignore", _JAX_AT_A_FORK, RuntimeWarning, "subprocess")
        try:
            ray_compat.start_local_ray(setup, own_import_path(), import_modules)
            with ray_compat.trials_without_runtime_env():
                yield base
        finally:
            ray.shutdown()


@contextlib.contextmanager
def further_node(
    machine: Node, trial_imports: Sequence[str], host: str, head: str
) -> Iterator[tuple[Groundwork, str]]:
    """Add this machine to the `embedded_ray` at the address `head`. Also yields the node's id."""
    with (
        _ready_for_a_node(machine, trial_imports, host) as (base, setup),
        ray_compat.joining_node(setup, head) as node_id,
    ):
        yield base, node_id


def _quickly() -> contextlib.AbstractContextManager[None]:
    return importing() if owns_process() else collection_paused()


@contextlib.contextmanager
def _ready_for_a_node(
    machine: Node, trial_imports: Sequence[str], host: str | None
) -> Iterator[tuple[Groundwork, ray_compat.NodeSetup]]:
    variables = ray_variables()
    if machine.simulated:
        # Ray grants no more GPUs than this lists, and no real card is touched.
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, range(machine.gpus)))
    with contextlib.ExitStack() as lifetime:
        base = lifetime.enter_context(contextlib.closing(groundwork()))
        base.start_forks(variables)
        if base.forks:
            # A library may look for cards as it is imported, before Ray has granted a worker any.
            base.forks.serve(() if has_real_gpus([machine]) else trial_imports)
        if in_slurm_job():
            lifetime.callback(ray_compat.forget_token)
        lifetime.enter_context(environment(variables))
        with _quickly():
            importlib.import_module("ray")
        if in_slurm_job():
            ray_compat.forget_token()
        lifetime.enter_context(private_start())
        stand_ins = lifetime.enter_context(_stand_ins(base.forks, host)) if base.forks else None
        objects = min(max((machine.memory or GIB) // 16, _SMALLEST_OBJECT_STORE), 2 * GIB)
        sizes = int(machine.cpus), machine.gpus, machine.memory, objects
        yield base, ray_compat.NodeSetup(*sizes, base.ray_folder, host, stand_ins, in_slurm_job())


@contextlib.contextmanager
def _stand_ins(forks: ForkServer, host: str | None) -> Iterator[ray_compat.StandIns]:
    """Has no Python process of the node import Ray for itself, unless there is work for it."""
    # On Linux this keeps a port from all but those who ask for it by number, as the agent will.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind((host or "127.0.0.1", 0))
        host, port = reserved.getsockname()
        yield ray_compat.StandIns(
            worker=[_FORK_CLIENT, forks.address, *[_STEADFAST] * in_slurm_job()],
            log_monitor=[_FORK_CLIENT, forks.address],
            dashboard_agent=[_DORMANT, f"{host}:0"],
            runtime_env_agent=[_DORMANT, f"{host}:{port}"],
            runtime_env_port=port,
        )
