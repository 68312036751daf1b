"""The Ray that a sweep runs on: its own, the caller's, or a cluster at an address."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace

from packtune.errors import BadInput, cause
from packtune.resources.nodes import MAX_CARDS, MAX_CPUS, Node, this_machine, with_local_cards
from packtune.sweeps.embedded_ray import embedded_ray


def ray_is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


@dataclass(frozen=True)
class Where:
    """On a Ray that packtune does not start, `simulate_gpus` says that its GPUs are logical."""

    cpus: int | None = None
    simulate_gpus: int = 0
    address: str | None = None

    def __post_init__(self) -> None:
        if self.cpus is not None and not 1 <= self.cpus <= MAX_CPUS:
            raise BadInput(f"--cpus: expected 1 to {MAX_CPUS}; found {self.cpus}")
        if not 0 <= self.simulate_gpus <= MAX_CARDS:
            raise BadInput(
                f"--simulate-gpus: expected 0 to {MAX_CARDS}; found {self.simulate_gpus}"
            )
        if self.cpus and self.address:
            raise BadInput("--cpus sizes packtune's own Ray; a cluster at --address has its own")

    @property
    def embedded(self) -> bool:
        return not self.address and not ray_is_running()

    def machine(self) -> Node:
        return this_machine(self.cpus, self.simulate_gpus)


class Cluster:
    """`nodes` answers before the embedded Ray is started, so that bad input starts nothing."""

    def __init__(self, where: Where, lifetime: contextlib.ExitStack) -> None:
        self._where = where
        self._machine = where.machine() if where.embedded else None
        self._cards: dict[str, Node] = {}
        if where.address and not ray_is_running():
            lifetime.enter_context(_attached(where.address))

    def start(self, lifetime: contextlib.ExitStack) -> None:
        if self._machine and not ray_is_running():
            lifetime.enter_context(embedded_ray(self._machine))

    def nodes(self) -> list[Node]:
        if self._machine and not ray_is_running():
            return [self._machine]
        import ray

        alive = [entry for entry in ray.nodes() if entry["Alive"]]
        if self._machine:
            return [replace(self._machine, name=alive[0]["NodeID"])]
        nodes = [
            Node(
                name=entry["NodeID"],
                cpus=entry["Resources"].get("CPU", 0),
                gpus=int(entry["Resources"].get("GPU", 0)),
                memory=int(entry["Resources"].get("memory", 1)),
                simulated=self._where.simulate_gpus > 0,
            )
            for entry in alive
        ]
        self._ask_for_cards([n for n in nodes if n.gpus and not n.simulated])
        return sorted((self._cards.get(node.name, node) for node in nodes), key=lambda n: n.name)

    def free(self) -> str:
        """What no job holds, ours or another's."""
        import ray

        free = ray.available_resources()
        return f"{free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"

    def _ask_for_cards(self, nodes: list[Node]) -> None:
        """Ray knows how many cards a node has, and nothing of their memory."""
        import ray
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        task = ray.remote(num_cpus=0)(with_local_cards)
        answers = [
            task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(n.name, False)).remote(
                n
            )
            for n in nodes
            if n.name not in self._cards
        ]
        for answer in answers:
            with contextlib.suppress(ray.exceptions.RayError):
                node = ray.get(answer, timeout=120)
                self._cards[node.name] = node


@contextlib.contextmanager
def _attached(address: str) -> Iterator[None]:
    """Leaving only disconnects: the cluster is not ours."""
    import ray

    try:
        ray.init(address=address, logging_level="ERROR")
    except (ConnectionError, RuntimeError, ValueError) as error:
        raise BadInput(f"cannot attach to Ray at {address}: {cause(error)}") from None
    try:
        yield
    finally:
        ray.shutdown()
