"""The nodes that the planner plans for: detected on this machine, or described by a user."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import psutil

from packtune.errors import BadInput, suggestion
from packtune.hyperparameters.values import GIB, parse_size
from packtune.resources.machines.cards import first_product_name, mps_runs, visible_cards, weakest
from packtune.resources.machines.cgroups import cpu_limits, memory_limits
from packtune.resources.machines.slurm_limits import slurm_limits

# The size of a simulated card, and of one whose size is neither described nor reported.
NOMINAL_CARD = 16 * GIB
MAX_NODES, MAX_CARDS, MAX_CPUS = 1024, 64, 4096
FOR_TRIALS = 0.9
"""The part of a machine's memory that trials may reserve. The rest is Ray's and the driver's."""


@dataclass(frozen=True)
class Node:
    """The resources of one node.

    `memory` is what trials may reserve; None sets no limit. Where its cards differ, `gpu_memory`
    and `capability` are the lowest among them.
    """

    name: str
    cpus: float
    gpus: int = 0
    memory: int | None = None
    gpu_memory: int = NOMINAL_CARD
    capability: float | None = None
    simulated: bool = False
    exclusive: bool = False
    accelerator: str | None = None
    expected: bool = False
    """True for a node that does not exist yet, but that an autoscaler may add."""


def has_real_gpus(nodes: Sequence[Node]) -> bool:
    return any(node.gpus and not node.simulated for node in nodes)


def most_cpus(nodes: Sequence[Node]) -> float:
    return max(node.cpus for node in nodes)


def smallest_card(nodes: Sequence[Node]) -> int:
    """The memory of the smallest card, in bytes."""
    return min((node.gpu_memory for node in nodes if node.gpus), default=nodes[0].gpu_memory)


def with_accelerator(nodes: Sequence[Node], accelerator: str | None) -> list[Node]:
    """The nodes, with their GPUs hidden unless they are of the type that a spec asks for."""
    return [
        node if accelerator in (None, node.accelerator) else replace(node, gpus=0, capability=None)
        for node in nodes
    ]


def require_accelerator(nodes: Sequence[Node], accelerator: str | None) -> None:
    """Raise BadInput if a spec asks for a type of card that no node has."""
    kinds = sorted({node.accelerator or "an unknown type" for node in nodes if node.gpus})
    if accelerator and accelerator not in kinds:
        raise BadInput(
            f"packing.accelerator: no node has {accelerator} cards; "
            + (f"there are cards of {', '.join(kinds)}" if kinds else "there is no GPU")
        )


def accelerator_type(product: str) -> str | None:
    """Ray's name for a card, such as `A100`, `RTX-A6000` or `GeForce-RTX-4090`.

    After the brand, it takes words in capitals up to the model number. A product that has no such
    form keeps its whole name.
    """
    words = product.split()
    for count, word in enumerate(words[1:] if words and words[0].isalnum() else [], start=1):
        capitals = re.split("[^A-Z0-9]", word)[0]
        if re.search("[0-9]", capitals):
            return "-".join([*words[1:count], capitals])
        if capitals != word:
            break
    return "-".join(product.removeprefix("NVIDIA ").split()) or None


def with_local_cards(node: Node) -> Node:
    """`node` with the facts of the cards that this process sees, as far as they are known."""
    if node.simulated:
        return node
    card = weakest(visible_cards())
    return replace(
        node,
        gpu_memory=card.memory or node.gpu_memory,
        capability=card.capability or node.capability,
        exclusive=card.exclusive and not mps_runs(),
    )


def with_memory_up_to(node: Node, limit: int | None) -> Node:
    """`node` for a job that may use `limit` bytes there in all."""
    if not (limit and node.memory):
        return node
    return replace(node, memory=min(node.memory, int(FOR_TRIALS * limit)))


def this_machine(cpus: int | None = None, simulate_gpus: int = 0) -> Node:
    """Describe this machine as a node, within the limits of its cgroups and of a Slurm job.

    Of the GPUs that Slurm has granted, all are simulated or none.
    """
    job = slurm_limits()
    memory = min(filter(None, [psutil.virtual_memory().total, job.memory, *memory_limits()]))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(cores or 1, job.cpus or MAX_CPUS, math.ceil(min(cpu_limits(), default=MAX_CPUS)))
    real_gpus = 0 if simulate_gpus else len(visible_cards()[: job.gpus])
    node = Node(
        name="this machine",
        cpus=cpus or cores,
        gpus=(job.gpus or simulate_gpus) if simulate_gpus else real_gpus,
        memory=int(memory * FOR_TRIALS),
        simulated=simulate_gpus > 0,
        # Ray labels a node by its first card, even a hidden one, and places trials by that label.
        accelerator=accelerator_type(first_product_name() or "") if real_gpus else None,
    )
    return with_local_cards(node)


def describe_nodes(descriptions: list[str]) -> list[Node]:
    """Parse node descriptions such as 'cpus=16,gpus=4,memory=64GiB,gpu_memory=80GiB,count=2'."""
    limits = {"cpus": (1, MAX_CPUS), "gpus": (0, MAX_CARDS), "count": (1, MAX_NODES)}
    nodes: list[Node] = []
    for text in descriptions:
        facts: dict[str, Any] = {}
        for pair in text.split(","):
            key, _, value = (part.strip() for part in pair.partition("="))
            try:
                if key in ("memory", "gpu_memory"):
                    facts[key] = max(parse_size(value), 1)
                elif key == "accelerator":
                    facts[key] = value
                elif key not in limits:
                    raise ValueError(
                        suggestion(key, [*limits, "memory", "gpu_memory", "accelerator"])
                    )
                elif value.isdecimal() and limits[key][0] <= int(value) <= limits[key][1]:
                    facts[key] = int(value)
                else:
                    raise ValueError("expected a whole number from {} to {}".format(*limits[key]))
            except ValueError as error:
                raise BadInput(f"node '{text}': {key}: {error}") from None
        if "cpus" not in facts:
            raise BadInput(f"node '{text}': cpus is required")
        for _ in range(facts.pop("count", 1)):
            nodes.append(Node(f"node {len(nodes)}", **facts))
    return nodes
