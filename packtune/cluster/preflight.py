"""Checks, before training, that each node of a cluster shares the sweep folder and has the env."""

import uuid
from collections.abc import Sequence

from packtune.cluster.connection import Cluster, ray_is_running
from packtune.cluster.live_nodes import on_each
from packtune.envs.kinds.registry import kind_of
from packtune.errors import BadInput, SweepError, describe_error
from packtune.jax_process import jax_on_cpu
from packtune.resources.machines.nodes import Node
from packtune.search_spaces.configs import RunEnv
from packtune.secret_values import FROM_ENV, resolved
from packtune.store.files.storage import PARTIAL, Storage
from packtune.store.folder import Folder
from packtune.worker.saving import not_shared


def check_nodes(cluster: Cluster, folder: Folder, envs: Sequence[RunEnv]) -> None:
    """Raise BadInput unless each node has the folder, the env's code and the spec's variables.

    Before Ray has started, only this process's variables are checked.
    """
    variables = [{FROM_ENV: name} for name in folder.mask.variables]
    if cluster.is_this_machine or not ray_is_running():
        resolved(variables)
        return
    import ray

    nodes = [node for node in cluster.nodes() if node.cpus and not node.expected]
    # A Ray that this program started on this one machine needs no check.
    only_this_node = [node.name for node in nodes] == [ray.get_runtime_context().get_node_id()]
    if only_this_node and not (cluster.attached or variables):
        return
    marker = f"{uuid.uuid4().hex}{PARTIAL}"
    folder.storage.write(marker, b"")
    try:
        shipped = list(map(cluster.as_workers_find, envs))
        faults = on_each(nodes, _try_node, folder.location, marker, shipped, variables)
    except ray.exceptions.RayError as error:
        reason = describe_error(getattr(error, "cause", None) or error)
        raise BadInput(f"a node cannot run packtune: {reason}") from None
    finally:
        folder.storage.delete(marker)
    by_fault: dict[str, list[str]] = {}
    hosts = {each["NodeID"]: each["NodeManagerHostname"] for each in ray.nodes()}
    for name, fault in faults.items():
        by_fault.setdefault(fault, []).append(f"{name[:8]} on {hosts[name]}")
    if problems := [
        f"node {', '.join(names)}: {fault}" for fault, names in by_fault.items() if fault
    ]:
        raise BadInput(*problems)


def _try_node(
    node: Node, location: str, marker: str, envs: Sequence[RunEnv], variables: list[dict[str, str]]
) -> str | None:
    """Runs on a node. Returns what is wrong there, if anything."""
    try:
        storage, own = Storage(location), f"{node.name}{PARTIAL}"
        if not storage.exists(marker):
            return not_shared(location)
        storage.write(own, b"")
        storage.delete(own)
        resolved(variables)
        for env in [env for env in envs if env.trainer_code is None]:
            with jax_on_cpu():
                kind_of(env).maker()
    except (BadInput, SweepError) as error:
        return str(error)
    return None
