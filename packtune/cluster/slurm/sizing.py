"""Plans a sweep for the job that it will get, and asks for what the user's options leave open."""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from packtune.cluster.slurm.options import JobOptions
from packtune.errors import BadInput
from packtune.hyperparameters.values import GIB, MIB, format_size
from packtune.resources.bundles import ONE
from packtune.resources.machines.nodes import FOR_TRIALS, Node
from packtune.resources.planner import Plan

# A small job starts soon. It gets more only where a single trial needs that.
_CPUS = (8, 16, 32, 64, 128)
_GPUS = (0, 1, 2, 4, 8)
# The plan leaves out what an env allocates, and Slurm kills a job that outgrows its memory.
_MARGIN, _FOR_THE_DRIVER = 1.5, 2 * GIB
# Slurm does not tell a card's memory, so this is no limit. The job plans again on the real cards.
_LARGE_CARD = 192 * GIB


class JobSize(NamedTuple):
    """One of a job's nodes, the sweep's plan, and the options that packtune adds to get them."""

    node: Node
    plan: Plan
    options: list[str]


def size_job(
    plan: Callable[[list[Node]], Plan],
    asked: JobOptions,
    sizes: Sequence[Node],
    like: Node,
) -> JobSize:
    """`sizes` are the partition's nodes, if known. The job's cards are `like` this node's.

    Raises BadInput if the sweep cannot run in such a job.
    """

    def planned(cpus: int, gpus: int, memory: int | None) -> JobSize:
        cards = (gpus or like.gpus, like.gpu_memory if like.simulated else _LARGE_CARD)
        nodes = [
            Node(
                f"node {number}",
                cpus,
                memory=memory and int(FOR_TRIALS * memory),
                gpus=cards[0],
                gpu_memory=cards[1],
                simulated=like.simulated,
                accelerator=like.accelerator,
            )
            for number in range(asked.nodes)
        ]
        return JobSize(nodes[0], plan(nodes), [])

    def memory_for(cpus: int, gpus: int) -> int | None:
        if asked.memory_per_cpu:
            return cpus * asked.memory_per_cpu
        return asked.memory or _largest(sizes, gpus).memory

    choices = [
        (cpus, gpus)
        for gpus in (_GPUS if asked.gpus is None else [asked.gpus])
        for cpus in _cpu_choices(asked, _largest(sizes, gpus))
        if gpus == (asked.gpus or 0) or gpus <= max((n.gpus for n in sizes), default=gpus)
    ]
    found = {}
    for cpus, gpus in choices:
        with contextlib.suppress(BadInput):
            found[cpus, gpus] = size = planned(cpus, gpus, memory_for(cpus, gpus))
            if not size.plan.skipped:
                break
    cpus, gpus = min(found, key=lambda each: len(found[each].plan.skipped), default=choices[-1])
    memory = memory_for(cpus, gpus)
    used_cpus, used_memory = _most_on_a_node(planned(cpus, gpus, memory).plan, asked.nodes)
    options = [f"--gpus-per-node={gpus}"] if gpus and asked.gpus is None else []
    if asked.cpus is None:
        cpus = min(cpus, used_cpus)
        options.append(f"--cpus-per-task={cpus}")
        memory = memory_for(cpus, gpus)
    counts_memory = memory or not sizes
    if asked.memory is None and not asked.memory_per_cpu and counts_memory:
        wanted = GIB * math.ceil((_MARGIN * used_memory + _FOR_THE_DRIVER) / GIB)
        memory = min(wanted, memory or wanted)
        options.append(f"--mem={memory // GIB}G" if memory == wanted else f"--mem={memory // MIB}")
    return planned(cpus, gpus, memory)._replace(options=options)


def _largest(sizes: Sequence[Node], gpus: int) -> Node:
    """The largest node that has so many GPUs. Where none is known, one without limits."""
    suited = [node for node in sizes if node.gpus >= gpus] or sizes
    return max(suited, key=lambda node: (node.cpus, node.memory or 0), default=Node("", _CPUS[-1]))


def _cpu_choices(asked: JobOptions, largest: Node) -> list[int]:
    if asked.cpus is not None:
        return [asked.cpus or int(largest.cpus)]
    return sorted({min(each, int(largest.cpus)) for each in _CPUS})


def _most_on_a_node(plan: Plan, nodes: int) -> tuple[int, int]:
    """The CPUs and the memory with which each node could hold its part of the largest trials."""
    at_once = math.ceil(len(plan.placements) / nodes)
    cpus = max(sum(bundle.cpus for bundle in trial.bundles) for trial in plan.trials)
    memory = max(sum(bundle.memory for bundle in trial.bundles) for trial in plan.trials)
    return max(math.ceil(at_once * cpus / ONE), 1), at_once * memory


def describe(size: JobSize, nodes: int) -> list[str]:
    """The job and its plan, in a line or two."""
    node, plan = size.node, size.plan
    parts = [f"{node.cpus:g} CPUs", f"{node.gpus} GPUs"]
    parts += [format_size(int(node.memory / FOR_TRIALS))] if node.memory else []
    where = "1 node" if nodes == 1 else f"each of {nodes} nodes"
    lines = [f"the job has {', '.join(parts)} on {where}; trials at once: {len(plan.placements)}"]
    if plan.skipped:
        lines.append(f"it will skip {len(plan.skipped)} runs: {plan.skipped[0][1].reason}")
    return lines
