"""The nodes of a running cluster, and those that its autoscaler may bring back."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from packtune.ray_compat import autoscaler_report
from packtune.resources.bundles import ACCELERATOR
from packtune.resources.machines.nodes import Node, with_local_cards

NodeType = tuple[float, int, str | None]
_ANSWER_SECONDS = 600


def type_of(node: Node) -> NodeType:
    """What nodes that can replace each other have in common."""
    return node.cpus, node.gpus, node.accelerator


def on_each(nodes: list[Node], function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    """Run `function(node, *args)` on each node. Returns the results by node name.

    A node that leaves the cluster meanwhile has no result.
    """
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy as OnNode

    task, answers = ray.remote(num_cpus=0, max_calls=1)(function), {}
    calls = [
        task.options(scheduling_strategy=OnNode(n.name, False)).remote(n, *args) for n in nodes
    ]
    gone = ray.exceptions.TaskUnschedulableError, ray.exceptions.NodeDiedError
    for node, call in zip(nodes, calls, strict=True):
        with contextlib.suppress(*gone, ray.exceptions.WorkerCrashedError):
            answers[node.name] = ray.get(call, timeout=_ANSWER_SECONDS)
    return answers


class LiveNodes:
    """Lists a running cluster's nodes for the planner. Each node's cards are examined once."""

    def __init__(self, simulated: bool) -> None:
        self._simulated = simulated
        self._with_cards: dict[str, Node] = {}
        self._most: dict[NodeType, list[Node]] = {}

    def nodes(self) -> list[Node]:
        import ray

        alive = [self._node(n["NodeID"], n["Resources"]) for n in ray.nodes() if n["Alive"]]
        # Ray knows how many cards a node has, and nothing of their memory.
        new = [n for n in alive if n.gpus and not n.simulated and n.name not in self._with_cards]
        self._with_cards |= on_each(new, with_local_cards) if new else {}
        alive = sorted((self._with_cards.get(n.name, n) for n in alive), key=lambda n: n.name)
        return alive + self._expected(alive)

    def _node(self, name: str, resources: Mapping[str, float]) -> Node:
        kinds = [key.removeprefix(ACCELERATOR) for key in resources if key.startswith(ACCELERATOR)]
        return Node(
            name=name,
            cpus=resources.get("CPU", 0),
            gpus=int(resources.get("GPU", 0)),
            memory=int(resources["memory"]) if "memory" in resources else None,
            accelerator=kinds[0] if kinds else None,
            simulated=self._simulated,
        )

    def _expected(self, alive: list[Node]) -> list[Node]:
        """Stand-ins for the nodes that have left, where an autoscaler can bring them back.

        Trials are planned for these too, because an autoscaler answers only to demand.
        """
        kinds: dict[NodeType, list[Node]] = {}
        for node in alive:
            kinds.setdefault(type_of(node), []).append(node)
        for kind, nodes in kinds.items():
            self._most[kind] = max(self._most.get(kind, []), nodes, key=len)
        missing = [
            replace(node, name=f"kind {index} #{number}", expected=True)
            for index, (kind, most) in enumerate(self._most.items())
            for number, node in enumerate(most[len(kinds.get(kind, ())) :])
        ]
        return missing if missing and autoscaler_report().can_launch else []
