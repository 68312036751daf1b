"""Plans a sweep for this machine, a live cluster or a described one, for `packtune plan`."""

import contextlib
from collections.abc import Sequence

from packtune.cli.plan_view import PlanSummary, summarise_plan
from packtune.cluster.connection import Cluster, RayOptions
from packtune.errors import BadInput
from packtune.resources.machines.nodes import Node, describe_nodes, this_machine
from packtune.sweeps.preparation.prepared import PreparedSweep


def described_nodes(
    ray_options: RayOptions,
    descriptions: Sequence[str],
    gpus: int | None,
    count: int | None,
    memory: str | None,
    gpu_memory: str | None,
) -> list[Node]:
    """Build the hypothetical nodes that `plan`'s options describe, if any.

    Each of `descriptions` is one kind of node. The last four arguments together describe another.
    """
    facts = {"gpus": gpus, "count": count, "memory": memory, "gpu_memory": gpu_memory}
    if given := [f"{key}={value}" for key, value in facts.items() if value is not None]:
        cpus = ray_options.cpus or this_machine().cpus
        descriptions = [",".join([f"cpus={cpus}", *given]), *descriptions]
    if descriptions and (ray_options.simulate_gpus or ray_options.address):
        raise BadInput("describe a cluster, or pass --simulate-gpus or --address; not both")
    return describe_nodes(list(descriptions))


def plan_sweep(
    prepared: PreparedSweep, described: list[Node], ray_options: RayOptions
) -> PlanSummary:
    """Plan on the `described` nodes or, with none, on the Ray that `ray_options` selects."""
    if not described and ray_options.cpus:
        described = [this_machine(ray_options.cpus, ray_options.simulate_gpus)]
    with contextlib.ExitStack() as lifetime:
        nodes = described or Cluster(ray_options, prepared.spec, lifetime).nodes()
        return summarise_plan(prepared, *prepared.plan(nodes))
