"""What is free on each node and card, and where Ray would put a bill.

Ray keeps a trial's bundles on as few nodes as it can. It gives a fraction to the fullest card
that still fits it, the lowest index on a tie, and whole GPUs to empty cards.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from packtune.resources.bundles import ONE, Bill, Bundle, itemise, units
from packtune.resources.nodes import Node
from packtune.search_spaces.spec import Packing
from packtune.search_spaces.values import format_size


@dataclass(frozen=True)
class Seat:
    bundle: Bundle
    node: str
    cards: tuple[int, ...]


@dataclass
class Free:
    cpus: int
    memory: float
    cards: list[int]

    def change(self, seat: Seat, sign: int) -> None:
        self.cpus += sign * seat.bundle.cpus
        self.memory += sign * seat.bundle.memory
        for card in seat.cards:
            self.cards[card] += sign * min(seat.bundle.gpus, ONE)

    def totals_hold(self, bill: Bill) -> bool:
        cpus, gpus, memory = map(sum, zip(*((b.cpus, b.gpus, b.memory) for b in bill), strict=True))
        return bool(cpus <= self.cpus and gpus <= sum(self.cards) and memory <= self.memory)

    def cards_for(self, bundle: Bundle) -> tuple[int, ...] | None:
        if bundle.cpus > self.cpus or bundle.memory > self.memory:
            return None
        each, count = min(bundle.gpus, ONE), math.ceil(bundle.gpus / ONE)
        fitting = sorted((free, card) for card, free in enumerate(self.cards) if free >= each)
        return tuple(card for _, card in fitting[:count]) if len(fitting) >= count else None


class Occupancy:
    """`packing` sets a sweep's own caps. `taken` holds the seats of each trial that runs."""

    def __init__(
        self,
        nodes: Sequence[Node],
        packing: Packing | None = None,
        taken: Iterable[list[Seat]] = (),
    ) -> None:
        self.nodes, self._packing = list(nodes), packing or Packing()
        self._trials = self._gpus = 0
        self.free = {
            node.name: Free(units(node.cpus), node.memory or math.inf, [ONE] * node.gpus)
            for node in nodes
        }
        for seats in taken:
            self._change(seats, -1)
            self._count(seats, +1)

    def _change(self, seats: Iterable[Seat], sign: int) -> None:
        for seat in seats:
            if seat.node in self.free:  # It may have left the cluster.
                self.free[seat.node].change(seat, sign)

    def _count(self, seats: list[Seat], sign: int) -> None:
        self._trials += sign
        self._gpus += sign * sum(seat.bundle.gpus for seat in seats)

    def release(self, seats: list[Seat]) -> None:
        self._change(seats, +1)
        self._count(seats, -1)

    def _cap_against(self, bill: Bill) -> str | None:
        trials, gpus = self._packing.max_trials, self._packing.max_gpus
        if trials and self._trials >= trials:
            return "trials"
        return "GPU" if gpus and self._gpus + sum(b.gpus for b in bill) > units(gpus) else None

    def place(self, bill: Bill) -> list[Seat] | None:
        """Take seats for a whole bill, in its order, or take nothing and return None."""
        seats = None if self._cap_against(bill) else self._find(bill)
        if seats:
            self._count(seats, +1)
        return seats

    def _find(self, bill: Bill) -> list[Seat] | None:
        # Roomiest first, as Ray does.
        names = sorted(self.free, key=lambda n: (-sum(self.free[n].cards), -self.free[n].cpus))
        for name in names:
            if seats := self._seat(bill, [name]):
                return seats
        # Ray splits a bill over nodes only where no node's totals seem to hold it.
        splits = len(bill) > 1 and not any(free.totals_hold(bill) for free in self.free.values())
        return self._seat(bill, names) if splits else None

    def _seat(self, bill: Bill, names: list[str]) -> list[Seat] | None:
        seats: dict[int, Seat] = {}
        for index in sorted(range(len(bill)), key=lambda index: -bill[index].gpus):
            for name in names:
                cards = self.free[name].cards_for(bill[index])
                if cards is not None:
                    seats[index] = Seat(bill[index], name, cards)
                    self.free[name].change(seats[index], -1)
                    break
            else:
                self._change(seats.values(), +1)
                return None
        return [seats[index] for index in range(len(bill))]

    def fits(self, bill: Bill) -> bool:
        seats = self.place(bill)
        if seats:
            self.release(seats)
        return seats is not None

    def lacking(self, bill: Bill) -> str:
        """The resource that keeps out a bill that does not fit."""
        if capped := self._cap_against(bill):
            return capped
        if not self.fits(tuple(replace(bundle, cpus=0, memory=0) for bundle in bill)):
            return "GPU"
        return "memory" if self.fits(tuple(replace(b, memory=0) for b in bill)) else "CPU"

    def shortfall(self, bill: Bill) -> str:
        """Why a bill does not fit, with the arithmetic."""
        resource, nodes = self.lacking(bill), list(self.free.values())
        if resource == "trials":
            return f"waits its turn under packing.max_trials, {self._packing.max_trials}"
        if self._cap_against(bill):
            cap = (
                f"packing.max_gpus is {self._packing.max_gpus:g}, with {self._gpus / ONE:g} in use"
            )
            return f"needs {itemise(bill, resource)}; {cap}"
        if resource == "GPU":
            amounts = [f"{free / ONE:g}" for node in nodes for free in node.cards]
            place = "card" if amounts else ""
        elif resource == "CPU":
            amounts, place = [f"{node.cpus / ONE:g}" for node in nodes], "node"
        else:
            amounts, place = [format_size(node.memory) for node in nodes], "node"
        listed = ", ".join(amounts[:16]) + (", ..." if len(amounts) > 16 else "")
        free = f"free on each {place}: {listed}" if place else "there is no GPU"
        return f"needs {itemise(bill, resource)}; {free}"


def slots(nodes: Sequence[Node], packing: Packing, bill: Bill, most: int) -> int:
    """How many trials with this bill an empty cluster holds, counting no further than `most`."""
    occupancy = Occupancy(nodes, packing)
    return next((count for count in range(most) if not occupancy.place(bill)), most)
