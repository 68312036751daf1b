"""Holds trials back until a card has room for them.

Ray judges a placement group by a node's totals, and keeps retrying one that fits the totals and
no single card, while smaller ones that would fit wait behind it. So Ray is handed only trials
that the planner's arithmetic can place. It still makes every placement.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from packtune.cluster.requests import TrialRequest
from packtune.resources.bundles import Bundles
from packtune.resources.machines.nodes import Node
from packtune.resources.occupancy import Occupancy, Placement
from packtune.search_spaces.schema.sections import Packing


class TrialQueue:
    """Holds the trials that wait, and tracks the room that the admitted ones take."""

    def __init__(self, nodes: Sequence[Node], packing: Packing | None = None) -> None:
        self._waiting: dict[Bundles, deque[tuple[int, TrialRequest]]] = {}
        self._tickets = itertools.count()
        self.admitted: dict[str, TrialRequest] = {}
        self._placements: dict[str, list[Placement]] = {}
        self._packing = packing
        self.set_nodes(nodes)

    def set_nodes(self, nodes: Sequence[Node]) -> None:
        """Take a changed list of nodes. Admitted trials keep their placements."""
        self._occupancy = Occupancy(nodes, self._packing, self._placements.values())
        self._full = False

    @property
    def has_waiting(self) -> bool:
        return bool(self._waiting)

    @property
    def idle(self) -> bool:
        return not self._waiting and not self.admitted

    def add(self, request: TrialRequest) -> None:
        self._waiting.setdefault(request.bundles, deque()).append((next(self._tickets), request))
        self._full = False

    def discard(self, is_unwanted: Callable[[TrialRequest], bool]) -> None:
        """Drop waiting trials."""
        waiting, self._waiting = self._waiting, {}
        for _, request in sorted(itertools.chain(*waiting.values()), key=lambda each: each[0]):
            if not is_unwanted(request):
                self.add(request)

    def admit(self, trial_id: str) -> TrialRequest | None:
        """Of the waiting trials that fit now, take the one that has waited longest."""
        if self._full:
            return None
        for bundles, queue in sorted(self._waiting.items(), key=lambda each: each[1][0][0]):
            if placements := self._occupancy.place(bundles):
                self._placements[trial_id], self.admitted[trial_id] = placements, queue.popleft()[1]
                if not queue:
                    del self._waiting[bundles]
                return self.admitted[trial_id]
        self._full = True
        return None

    def has_room_for(self, bundles: Bundles) -> bool:
        """Whether no trial is waiting, and one more with these bundles would fit."""
        return not self._waiting and self._occupancy.fits(bundles)

    def correct(self, trial_id: str, actors: list[dict[str, Any]]) -> None:
        """Replace the predicted placements by those that the trial's processes report."""
        placements = self._placements[trial_id]
        if len(actors) != len(placements):
            return
        reported = [
            replace(placement, node=actor["node"], cards=tuple(actor["cards"]))
            if len(actor["cards"]) == len(placement.cards)
            else placement
            for placement, actor in zip(placements, actors, strict=True)
        ]
        if reported != placements:
            self._placements[trial_id] = reported
            self.set_nodes(self._occupancy.nodes)

    def release(self, trial_id: str) -> TrialRequest:
        """Free the resources of a trial that has ended, and return its request."""
        self._occupancy.release(self._placements.pop(trial_id))
        self._full = False
        return self.admitted.pop(trial_id)

    def waits(self) -> list[str]:
        """Lines for the progress display on what each kind of queued trial is waiting for."""
        return [
            f"{len(queue)} waiting; each {self._occupancy.shortfall(bundles)}"
            for bundles, queue in list(self._waiting.items())[:3]
            if not self._occupancy.fits(bundles)
        ]
