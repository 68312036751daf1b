"""Starts packtune's own Ray on this machine. It listens on loopback and sends nothing out."""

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
from packtune.hyperparameters.values import GIB
from packtune.output import owns_process
from packtune.process_state import collection_paused, environment, importing
from packtune.resources.machines.nodes import Node, has_real_gpus

_FORK_CLIENT, _DORMANT = (
    str(Path(__file__).absolute().with_name(name)) for name in ("fork_client.py", "dormant.py")
)
_JAX_AT_A_FORK = r"os\.fork\(\) was called"


@contextlib.contextmanager
def private_start() -> Iterator[None]:
    """Make any Ray node that starts in this block bind to loopback and send nothing out."""
    with environment(PRIVATE), ray_compat.nodes_without_outward_services():
        yield


@contextlib.contextmanager
def embedded_ray(
    machine: Node, needed_later: Sequence[str] = (), trial_imports: Sequence[str] = ()
) -> Iterator[Groundwork]:
    """Run a private Ray with this machine's resources, and end it on leaving.

    This process idles while Ray starts, so it imports the modules `needed_later` then. The workers
    are forked from a process that has imported the `trial_imports`.
    """

    quickly = importing if owns_process() else collection_paused

    def import_modules() -> None:
        with quickly():
            for name in ("ray.tune", *needed_later):
                importlib.import_module(name)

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
        lifetime.enter_context(environment(variables))
        with quickly():
            import ray
        lifetime.enter_context(private_start())
        stand_ins = lifetime.enter_context(_stand_ins(base.forks)) if base.forks else None
        lifetime.callback(ray.shutdown)
        # Ray's children run a new program at once, so JAX's threads cannot block them.
        warnings.filterwarnings("ignore", _JAX_AT_A_FORK, RuntimeWarning, "subprocess")
        ray_compat.start_local_ray(
            machine.memory,
            base.ray_folder,
            own_import_path(),
            meanwhile=import_modules,
            stand_ins=stand_ins,
            num_cpus=int(machine.cpus),
            num_gpus=machine.gpus,
            object_store_memory=min(2 * GIB, (machine.memory or GIB) // 16),
            include_dashboard=False,
        )
        with ray_compat.trials_without_runtime_env():
            yield base


@contextlib.contextmanager
def _stand_ins(forks: ForkServer) -> Iterator[ray_compat.StandIns]:
    """Has no Python process of the node import Ray for itself, unless there is work for it."""
    # On Linux this keeps a port from all but those who ask for it by number, as the agent will.
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        yield ray_compat.StandIns(
            worker=[_FORK_CLIENT, forks.address],
            log_monitor=[_FORK_CLIENT, forks.address],
            dashboard_agent=[_DORMANT, "0"],
            runtime_env_agent=[_DORMANT, str(port)],
            runtime_env_port=port,
        )
