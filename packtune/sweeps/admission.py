"""Holds trials back until a card has room for them.

Ray judges a placement group by a node's totals, and keeps retrying one that fits the totals and
no single card, while smaller ones that would fit wait behind it. So Ray is handed only trials
that the planner's arithmetic can seat. It still makes every placement.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from packtune.resources.bundles import Bill
from packtune.resources.nodes import Node
from packtune.resources.occupancy import Occupancy, Seat
from packtune.search_spaces.spec import Packing
from packtune.sweeps.jobs import Order


@dataclass(frozen=True)
class Ticket:
    """A trial before it has an id."""

    order: Order
    bill: Bill
    accelerator: str | None = None


class Admission:
    def __init__(self, nodes: Sequence[Node], packing: Packing | None = None) -> None:
        self._waiting: dict[Bill, deque[Ticket]] = {}
        self.admitted: dict[str, Ticket] = {}
        self._seats: dict[str, list[Seat]] = {}
        self._packing = packing
        self.set_nodes(nodes)

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        self._occupancy, self._full = Occupancy(nodes, self._packing, self._seats.values()), False

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def idle(self) -> bool:
        return not self._waiting and not self.admitted

    def add(self, ticket: Ticket) -> None:
        self._waiting.setdefault(ticket.bill, deque()).append(ticket)
        self._full = False

    def admit(self, trial_id: str) -> Ticket | None:
        """The first waiting trial that fits now, whatever waits before it."""
        for bill, queue in () if self._full else self._waiting.items():
            if seats := self._occupancy.place(bill):
                self._seats[trial_id], self.admitted[trial_id] = seats, queue.popleft()
                if not queue:
                    del self._waiting[bill]
                return self.admitted[trial_id]
        self._full = True
        return None

    def has_room_for(self, bill: Bill) -> bool:
        return not self._waiting and self._occupancy.fits(bill)

    def correct(self, trial_id: str, actors: list[dict[str, Any]]) -> None:
        """Replace the predicted seats by those that the trial's processes report."""
        seats = self._seats[trial_id]
        if len(actors) != len(seats):
            return
        reported = [
            replace(seat, node=actor["node"], cards=tuple(actor["cards"]))
            if len(actor["cards"]) == len(seat.cards)
            else seat
            for seat, actor in zip(seats, actors, strict=True)
        ]
        if reported != seats:
            self._seats[trial_id] = reported
            self.set_nodes(self._occupancy.nodes)

    def release(self, trial_id: str) -> Ticket:
        self._occupancy.release(self._seats.pop(trial_id))
        self._full = False
        return self.admitted.pop(trial_id)

    def waits(self) -> list[str]:
        """What each kind of waiting trial waits for."""
        return [
            f"{len(queue)} waiting; each {self._occupancy.shortfall(bill)}"
            for bill, queue in list(self._waiting.items())[:3]
            if not self._occupancy.fits(bill)
        ]
