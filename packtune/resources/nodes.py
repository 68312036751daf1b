"""The nodes that the planner plans for: detected on this machine, or described by a user."""

import math
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import psutil

from packtune.algorithms.values import GIB, parse_size
from packtune.errors import BadInput, suggestion
from packtune.resources.cards import mps_runs, visible_cards

# The size of a simulated card, and of a described one whose size is not given.
NOMINAL_CARD = 16 * GIB
MAX_NODES, MAX_CARDS, MAX_CPUS = 1024, 64, 4096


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


def with_local_cards(node: Node) -> Node:
    """`node` with the facts of the cards that this process sees."""
    cards = visible_cards()
    if not cards or node.simulated:
        return node
    return replace(
        node,
        gpu_memory=min(card.memory for card in cards),
        capability=min(card.capability for card in cards),
        accelerator=node.accelerator
        or next(iter(re.findall(r"\w+\s+([A-Z0-9]+)", cards[0].name)), None),
        exclusive=any(card.exclusive for card in cards) and not mps_runs(),
    )


def this_machine(cpus: int | None = None, simulate_gpus: int = 0) -> Node:
    """Describe this machine as a node, within its cgroup limits.

    A tenth of the memory is left to Ray and the driver.
    """
    quota = _cgroup_limit("cpu.max")
    memory = min([psutil.virtual_memory().total, *_cgroup_limit("memory.max")])
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = min(cores or 1, math.ceil(quota[0] / quota[1]) if quota else MAX_CPUS)
    node = Node(
        name="this machine",
        cpus=cpus or cores,
        gpus=simulate_gpus or len(visible_cards()),
        memory=int(memory * 0.9),
        simulated=simulate_gpus > 0,
    )
    return with_local_cards(node)


def _cgroup_limit(name: str) -> list[int]:
    """The numbers in a cgroup limit file; an empty list where there is no limit."""
    path = Path("/sys/fs/cgroup", name)
    words = path.read_text().split() if path.exists() else ["max"]
    return [] if words[0] == "max" else [int(word) for word in words]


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
        for _ in range(facts.get("count", 1)):
            nodes.append(
                Node(
                    name=f"node {len(nodes)}",
                    cpus=facts["cpus"],
                    gpus=facts.get("gpus", 0),
                    memory=facts.get("memory"),
                    gpu_memory=facts.get("gpu_memory", NOMINAL_CARD),
                    accelerator=facts.get("accelerator"),
                )
            )
    return nodes
