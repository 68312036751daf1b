"""What is free on each node and card, and where Ray would put a bill.

Ray keeps a trial's bundles on as few nodes as it can. It gives a fraction to the fullest card
that still fits it, the lowest index on a tie, and whole GPUs to empty cards.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from packtune.resources.bundles import ONE, Bill, Bundle, itemise, units
from packtune.resources.nodes import Node
from packtune.search_spaces.values import format_size

RESOURCES = ("GPU", "CPU", "memory")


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

    def cards_for(self, bundle: Bundle) -> tuple[int, ...] | None:
        if bundle.cpus > self.cpus or bundle.memory > self.memory:
            return None
        each, count = min(bundle.gpus, ONE), math.ceil(bundle.gpus / ONE)
        fitting = sorted((free, card) for card, free in enumerate(self.cards) if free >= each)
        return tuple(card for _, card in fitting[:count]) if len(fitting) >= count else None


class Occupancy:
    def __init__(self, nodes: Sequence[Node], taken: Iterable[Seat] = ()) -> None:
        self.nodes = list(nodes)
        self.free = {
            node.name: Free(units(node.cpus), node.memory or math.inf, [ONE] * node.gpus)
            for node in nodes
        }
        for seat in taken:
            if seat.node in self.free:
                self.free[seat.node].change(seat, -1)

    def release(self, seats: Iterable[Seat]) -> None:
        for seat in seats:
            self.free[seat.node].change(seat, +1)

    def place(self, bill: Bill) -> list[Seat] | None:
        """Take seats for a whole bill, in its order, or take nothing and return None."""
        # Roomiest first, as Ray does.
        names = sorted(self.free, key=lambda n: (-sum(self.free[n].cards), -self.free[n].cpus))
        for name in names:
            if seats := self._seat(bill, [name]):
                return seats
        return self._seat(bill, names) if len(bill) > 1 and len(names) > 1 else None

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
                self.release(seats.values())
                return None
        return [seats[index] for index in range(len(bill))]

    def fits(self, bill: Bill) -> bool:
        seats = self.place(bill)
        self.release(seats or ())
        return seats is not None

    def lacking(self, bill: Bill) -> str:
        """The resource that keeps out a bill that does not fit."""
        if not self.fits(tuple(replace(bundle, cpus=0, memory=0) for bundle in bill)):
            return "GPU"
        return "memory" if self.fits(tuple(replace(b, memory=0) for b in bill)) else "CPU"

    def shortfall(self, bill: Bill) -> str:
        """Why a bill does not fit, with the arithmetic."""
        resource, nodes = self.lacking(bill), list(self.free.values())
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


def slots(nodes: Sequence[Node], bill: Bill, most: int) -> int:
    """How many trials with this bill an empty cluster holds, counting no further than `most`."""
    occupancy = Occupancy(nodes)
    return next((count for count in range(most) if not occupancy.place(bill)), most)
