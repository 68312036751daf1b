"""Tracks what is free on each node and card, and predicts where Ray would put a trial.

Ray keeps a trial's bundles on as few nodes as it can. It gives a fraction to the fullest card that
still fits it, the lowest index on a tie, and whole GPUs to empty cards.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from packtune.hyperparameters.values import format_size
from packtune.resources.bundles import ONE, Bundle, Bundles, itemise, units
from packtune.resources.machines.nodes import Node
from packtune.search_spaces.schema.sections import Packing


@dataclass(frozen=True)
class Placement:
    """Where one bundle goes: a node, and the indices of the cards that it uses there."""

    bundle: Bundle
    node: str
    cards: tuple[int, ...]


@dataclass
class FreeResources:
    """What is unreserved on one node: CPUs and each card in units of 1 / ONE, memory in bytes."""

    cpus: int
    memory: float
    cards: list[int]

    def change(self, placement: Placement, sign: int) -> None:
        """Reserve a placement's resources (`sign` -1), or give them back (+1)."""
        self.cpus += sign * placement.bundle.cpus
        self.memory += sign * placement.bundle.memory
        for card in placement.cards:
            self.cards[card] += sign * min(placement.bundle.gpus, ONE)

    def totals_hold(self, bundles: Bundles) -> bool:
        """Whether the node's totals cover the bundles, however its free GPU is split over cards."""
        cpus, gpus, memory = map(
            sum, zip(*((b.cpus, b.gpus, b.memory) for b in bundles), strict=True)
        )
        return bool(cpus <= self.cpus and gpus <= sum(self.cards) and memory <= self.memory)

    def cards_for(self, bundle: Bundle) -> tuple[int, ...] | None:
        """The cards that a bundle would get here: () if it needs none, None if it does not fit."""
        if bundle.cpus > self.cpus or bundle.memory > self.memory:
            return None
        each, count = min(bundle.gpus, ONE), math.ceil(bundle.gpus / ONE)
        fitting = sorted((free, card) for card, free in enumerate(self.cards) if free >= each)
        return tuple(card for _, card in fitting[:count]) if len(fitting) >= count else None


class Occupancy:
    """A model of a cluster's free resources, on which trials are placed as Ray would place them.

    `packing` sets a sweep's own caps. `taken` holds the placements of each running trial.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        packing: Packing | None = None,
        taken: Iterable[list[Placement]] = (),
    ) -> None:
        self.nodes, self._packing = list(nodes), packing or Packing()
        self._trials = self._gpus = 0
        self.free = {
            node.name: FreeResources(units(node.cpus), node.memory or math.inf, [ONE] * node.gpus)
            for node in nodes
        }
        for placements in taken:
            self._change(placements, -1)
            self._count(placements, +1)

    def _change(self, placements: Iterable[Placement], sign: int) -> None:
        for placement in placements:
            if placement.node in self.free:  # It may have left the cluster.
                self.free[placement.node].change(placement, sign)

    def _count(self, placements: list[Placement], sign: int) -> None:
        self._trials += sign
        self._gpus += sign * sum(placement.bundle.gpus for placement in placements)

    def release(self, placements: list[Placement]) -> None:
        self._change(placements, +1)
        self._count(placements, -1)

    def _exceeded_cap(self, bundles: Bundles) -> str | None:
        """Which of the sweep's own caps one more trial would exceed: 'trials', 'GPU' or None."""
        trials, gpus = self._packing.max_trials, self._packing.max_gpus
        if trials and self._trials >= trials:
            return "trials"
        return "GPU" if gpus and self._gpus + sum(b.gpus for b in bundles) > units(gpus) else None

    def place(self, bundles: Bundles) -> list[Placement] | None:
        """Reserve all of a trial's bundles, and return their placements in the same order.

        Where they do not all fit, reserves nothing and returns None.
        """
        placements = None if self._exceeded_cap(bundles) else self._find(bundles)
        if placements:
            self._count(placements, +1)
        return placements

    def _find(self, bundles: Bundles) -> list[Placement] | None:
        # Roomiest first, as Ray does.
        names = sorted(self.free, key=lambda n: (-sum(self.free[n].cards), -self.free[n].cpus))
        for name in names:
            if placements := self._place_on(bundles, [name]):
                return placements
        # Ray splits a trial over nodes only where no single node's totals cover its bundles.
        splits = len(bundles) > 1 and not any(
            free.totals_hold(bundles) for free in self.free.values()
        )
        return self._place_on(bundles, names) if splits else None

    def _place_on(self, bundles: Bundles, names: list[str]) -> list[Placement] | None:
        placements: dict[int, Placement] = {}
        for index in sorted(range(len(bundles)), key=lambda index: -bundles[index].gpus):
            for name in names:
                cards = self.free[name].cards_for(bundles[index])
                if cards is not None:
                    placements[index] = Placement(bundles[index], name, cards)
                    self.free[name].change(placements[index], -1)
                    break
            else:
                self._change(placements.values(), +1)
                return None
        return [placements[index] for index in range(len(bundles))]

    def fill(self, bundles: Bundles, most: int) -> int:
        """Place as many such trials as fit, up to `most`, and return their number."""
        return next((count for count in range(most) if not self.place(bundles)), most)

    def fits(self, bundles: Bundles) -> bool:
        """Whether `place` would succeed. Reserves nothing."""
        placements = self.place(bundles)
        if placements:
            self.release(placements)
        return placements is not None

    def lacking(self, bundles: Bundles) -> str:
        """Name what keeps out bundles that do not fit: 'trials', 'GPU', 'CPU' or 'memory'."""
        if capped := self._exceeded_cap(bundles):
            return capped
        if not self.fits(tuple(replace(bundle, cpus=0, memory=0) for bundle in bundles)):
            return "GPU"
        return "memory" if self.fits(tuple(replace(b, memory=0) for b in bundles)) else "CPU"

    def shortfall(self, bundles: Bundles) -> str:
        """Explain to a user why bundles do not fit: what they need, and what is free."""
        resource, nodes = self.lacking(bundles), list(self.free.values())
        if resource == "trials":
            return f"waits its turn under packing.max_trials, {self._packing.max_trials}"
        if self._exceeded_cap(bundles):
            cap = (
                f"packing.max_gpus is {self._packing.max_gpus:g}, with {self._gpus / ONE:g} in use"
            )
            return f"needs {itemise(bundles, resource)}; {cap}"
        if resource == "GPU":
            amounts = [f"{free / ONE:g}" for node in nodes for free in node.cards]
            place = "card" if amounts else ""
        elif resource == "CPU":
            amounts, place = [f"{node.cpus / ONE:g}" for node in nodes], "node"
        else:
            amounts, place = [format_size(node.memory) for node in nodes], "node"
        listed = ", ".join(amounts[:16]) + (", ..." if len(amounts) > 16 else "")
        free = f"free on each {place}: {listed}" if place else "there is no GPU"
        return f"needs {itemise(bundles, resource)}; {free}"
