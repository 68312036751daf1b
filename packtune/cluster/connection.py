"""Connects a sweep to Ray: an embedded one, the calling program's, or a cluster at an address."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packtune.child_processes import hash_seed_variables, users_hash_seed
from packtune.cluster.embedded.own_ray import OnThisMachine, OwnRay
from packtune.cluster.embedded.watchdog import RayWatch
from packtune.cluster.live_nodes import LiveNodes, NodeType, type_of
from packtune.cluster.slurm.allocation import OnAllocation, reaches_beyond_this_machine
from packtune.cluster.slurm.granted import granted_machine
from packtune.cluster.upload import staged
from packtune.errors import BadInput
from packtune.output import output_to
from packtune.ray_compat import (
    trials_with_literal_variables,
    trials_with_variables,
    without_rays_signal_handlers,
)
from packtune.resources.machines.nodes import MAX_CARDS, MAX_CPUS, Node
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.spec import Spec

WRONG_TOKEN = "refused the token: set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH to the cluster's"


def ray_is_running() -> bool:
    """Whether this process is already connected to a Ray. Does not import Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@dataclass(frozen=True)
class RayOptions:
    """The user's choice of which Ray to run on, and of the embedded Ray's size.

    On a Ray that packtune does not start, `simulate_gpus` says that its GPUs are logical.

    `origin` is set only in a submitted job, whose code the nodes have already. It is the spec's
    folder on the machine that submitted the job.
    """

    cpus: int | None = None
    simulate_gpus: int = 0
    address: str | None = None
    origin: str | None = None

    def __post_init__(self) -> None:
        if self.cpus is not None and not 1 <= self.cpus <= MAX_CPUS:
            raise BadInput(f"--cpus: expected 1 to {MAX_CPUS}; found {self.cpus}")
        if not 0 <= self.simulate_gpus <= MAX_CARDS:
            raise BadInput(
                f"--simulate-gpus: expected 0 to {MAX_CARDS}; found {self.simulate_gpus}"
            )
        if self.cpus and self.address:
            raise BadInput("--cpus sizes packtune's own Ray, so it cannot be used with --address")


class Cluster:
    """The Ray that one launch runs on, and its nodes.

    A remote cluster is attached at once, but the embedded Ray starts only in `start`. `nodes`
    answers before that, so a sweep can be planned first and bad input starts nothing.
    """

    def __init__(self, ray_options: RayOptions, spec: Spec, lifetime: contextlib.ExitStack) -> None:
        self._kinds: dict[NodeType, Node] = {}
        self._live = LiveNodes(ray_options.simulate_gpus > 0)
        self._own: OwnRay | None = None
        self._shipped: Path | None = None
        # The report of a sweep with several seeds has statistics.
        self._needed_later = ["scipy.optimize"] if len(spec.seeds) > 1 else []
        self.attached = bool(ray_options.address) and not ray_is_running()
        if ray_is_running():
            if ray_options.cpus:
                raise BadInput("cpus sizes packtune's own Ray, and this program already runs one")
            return
        if not (ray_options.address or ray_options.cpus) and reaches_beyond_this_machine():
            self._own = OnAllocation(ray_options.simulate_gpus, lifetime)
        elif not ray_options.address:
            self._own = OnThisMachine(granted_machine(ray_options.cpus, ray_options.simulate_gpus))
        elif ray_options.origin:
            lifetime.enter_context(_attached(ray_options.address, None))
        else:
            upload, self._shipped = lifetime.enter_context(staged(spec))
            lifetime.enter_context(_attached(ray_options.address, {"working_dir": str(upload)}))

    @property
    def embedded(self) -> bool:
        return self._own is not None

    @property
    def is_this_machine(self) -> bool:
        return isinstance(self._own, OnThisMachine)

    def start(
        self, lifetime: contextlib.ExitStack, trial_imports: Sequence[str], watch: RayWatch
    ) -> None:
        """Start the embedded Ray. It runs until `lifetime` closes."""
        assert self._own
        self._own.start(lifetime, self._needed_later, trial_imports, watch)

    def prepare_running_ray(self, lifetime: contextlib.ExitStack) -> None:
        """Get a Ray that packtune has not started ready for trials, until `lifetime` closes."""
        lifetime.enter_context(trials_with_literal_variables())
        of_job = sys.modules["ray"].get_runtime_context().runtime_env.env_vars()
        hash_seed = users_hash_seed(of_job) or hash_seed_variables()
        lifetime.enter_context(trials_with_variables(hash_seed))

    def start_workers_anew(self) -> None:
        """Fork no further worker. Forks have their objects at like addresses, which a set's order
        may follow, so a rerun in one could repeat by luck.
        """
        if self._own:
            self._own.stop_forking()

    def nodes(self) -> list[Node]:
        """The nodes to plan for: those alive, and those that an autoscaler may bring back."""
        nodes = list(self._own.nodes) if self._own else self._live.nodes()
        self._kinds |= {type_of(node): node for node in nodes}
        return nodes

    def departed(self, nodes: list[Node]) -> list[Node]:
        """One node of each type that the cluster had earlier in this launch, and `nodes` lack."""
        present = {type_of(node) for node in nodes}
        return [node for kind, node in self._kinds.items() if kind not in present]

    def as_workers_find(self, env: RunEnv) -> RunEnv:
        """Point an env at the uploaded copy of the user's code, if there is one."""
        return replace(env, folder=self._shipped) if self._shipped else env

    def free(self) -> str:
        """The CPUs and GPUs that no job holds, ours or another's, as text for a message."""
        free = sys.modules["ray"].available_resources()
        return f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"


@contextlib.contextmanager
def _attached(address: str, runtime_env: dict[str, Any] | None) -> Iterator[None]:
    """Connect to a running cluster. Leaving only disconnects, since the cluster is not ours."""
    if "://" in address:
        raise BadInput(
            "--address takes the head's HOST:PORT (6379 by default), or 'auto' on one of the "
            "cluster's nodes; for the Jobs server's URL, use `packtune submit`"
        )
    if address != "auto":
        host, _, port = address.rpartition(":")
        try:  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        except (OSError, ValueError, OverflowError) as error:
            raise BadInput(f"cannot reach a Ray head at {address}: {error}") from None
    import ray

    try:
        # Native code would add lines of its own to each error.
        with open(os.devnull, "w") as nowhere, output_to(nowhere), without_rays_signal_handlers():
            ray.init(address=address, runtime_env=runtime_env, logging_level="ERROR")
    except ray.exceptions.AuthenticationError:
        raise BadInput(f"the Ray cluster at {address} {WRONG_TOKEN}") from None
    except (ConnectionError, RuntimeError, ValueError) as error:
        ray.shutdown()
        raise BadInput(
            f"cannot attach to Ray at {address}: {' '.join(str(error).split())}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()
