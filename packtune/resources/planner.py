"""Runs -> trials for a given cluster. Pure arithmetic: free slots are filled, then runs stacked."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packtune.resources.bundles import ONE, Bill, bill_for
from packtune.resources.feasibility import obstacle
from packtune.resources.nodes import Node
from packtune.resources.occupancy import Occupancy, Seat
from packtune.resources.sizing import Cost, has_real_gpus, size
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.rules import Refusal
from packtune.search_spaces.spec import Packing


@dataclass(frozen=True)
class Trial:
    """`share` is what each learner may use. `bill` is what is reserved, which spreading widens."""

    runs: tuple[Run, ...]
    share: int
    bill: Bill

    @property
    def config(self) -> Config:
        """The first run's config. The others agree with it on all but numbers."""
        return self.runs[0].config


@dataclass(frozen=True)
class Plan:
    """`seats` holds, by position in `trials`, the places of those that start at once."""

    trials: list[Trial]
    seats: dict[int, list[Seat]]
    skipped: list[tuple[Run, Refusal]]
    limited_by: str
    widened_to: int = 0


@dataclass
class _Group:
    runs: list[Run]
    share: int
    trials: int

    @property
    def stack(self) -> int:
        return math.ceil(len(self.runs) / self.trials)


@dataclass(frozen=True)
class Planner:
    """`costs` holds the measured cost of each shape, where there is one.

    With `lanes`, every stack is padded to that size, so splitting one would only repeat its work.
    """

    nodes: Sequence[Node]
    env: EnvFacts
    packing: Packing = field(default_factory=Packing)
    costs: Mapping[str, Cost] = field(default_factory=dict)
    lanes: int = 0

    def plan(self, runs: Sequence[Run]) -> Plan:
        groups, skipped = self._groups(runs)
        if not self.lanes:
            self._split(groups)
        trials = self._trials(groups)
        seats, occupancy = self._first_wave(trials)
        waiting = [t for index, t in enumerate(trials) if index not in seats]
        blocked = waiting or [t for t in trials if len(t.runs) > 1 and not occupancy.fits(t.bill)]
        limit = occupancy.lacking(blocked[0].bill) if blocked else "trials"
        plan = Plan(trials, seats, skipped, limit)
        # A capped sweep shares its cluster, and wider reservations would keep the others out.
        capped = self.packing.max_trials or self.packing.max_gpus
        most = _most_on_a_card(seats)
        spreads = range(1, most) if self.packing.spread and not capped else ()
        # Ray picks a node by its total, and keeps retrying one whose cards' leftovers add up to a
        # share that none of them holds. So among several nodes, reservations take the leftovers.
        several = sum(node.gpus > 0 for node in self.nodes) > 1
        return self._widen(plan, [*spreads, *[most] * (several and most > 0)])

    def trial(self, runs: Sequence[Run], share: int) -> Trial:
        return Trial(
            tuple(runs), share, self._bill(runs[0].config, share, max(len(runs), self.lanes))
        )

    def _bill(self, config: Config, share: int, stack: int) -> Bill:
        return bill_for(config, self.env, share, stack, has_real_gpus(self.nodes))

    def _groups(self, runs: Sequence[Run]) -> tuple[list[_Group], list[tuple[Run, Refusal]]]:
        """The runs by shape, each group in as few trials as memory allows."""
        by_shape: dict[str, list[Run]] = {}
        skipped = [(run, run.config.refusals[0]) for run in runs if run.config.refusals]
        for run in runs:
            if not run.config.refusals:
                by_shape.setdefault(run.config.shape, []).append(run)
        groups, total, empty = [], len(runs) - len(skipped), Occupancy(self.nodes, self.packing)
        for shape, members in by_shape.items():
            config, measured = members[0].config, self.costs.get(shape)
            sizing = size(config, self.env, self.nodes, total, self.packing, measured, self.lanes)
            share, stack = sizing.share, min(sizing.max_stack, len(members))
            if refusal := obstacle(config, self.env, share, self._bill(config, share, 1), empty):
                skipped += [(run, refusal) for run in members]
                continue
            while stack > 1 and not self.lanes and not empty.fits(self._bill(config, share, stack)):
                stack //= 2
            groups.append(_Group(members, share, math.ceil(len(members) / stack)))
        return groups, skipped

    def _split(self, groups: list[_Group]) -> None:
        """Add trials to the groups with the largest stacks, until the last wave is full."""
        while True:
            trials = self._trials(groups)
            seats, occupancy = self._first_wave(trials)
            waves = len(seats) < len(trials)
            spare = -len(trials) % len(seats) if waves else math.inf
            heap = [(-group.stack, index) for index, group in enumerate(groups)]
            heapq.heapify(heap)
            added = 0
            while heap and added < spare:
                group = groups[(index := heapq.heappop(heap)[1])]
                stack = math.ceil(len(group.runs) / (group.trials + 1))
                bill = self._bill(group.runs[0].config, group.share, stack)
                if group.stack > 1 and (waves or occupancy.place(bill)):
                    group.trials += 1
                    added += 1
                    heapq.heappush(heap, (-group.stack, index))
            # Smaller stacks reserve less memory, which can make room for yet more trials.
            if waves or not added:
                return

    def _trials(self, groups: list[_Group]) -> list[Trial]:
        """Runs are dealt in turn, so each stack gets fast and slow configs. Large bills lead."""
        trials = [
            self.trial(group.runs[index :: group.trials], group.share)
            for group in groups
            for index in range(group.trials)
        ]
        return sorted(trials, key=lambda t: (-sum(b.gpus for b in t.bill), -len(t.runs)))

    def _first_wave(self, trials: list[Trial]) -> tuple[dict[int, list[Seat]], Occupancy]:
        occupancy, seats, full = Occupancy(self.nodes, self.packing), {}, set()
        for index, trial in enumerate(trials):
            if trial.bill not in full and (placed := occupancy.place(trial.bill)):
                seats[index] = placed
            else:
                full.add(trial.bill)
        return seats, occupancy

    def _widen(self, plan: Plan, parts: list[int]) -> Plan:
        """Ray fills one card before it touches the next, and takes no card index. But it cannot
        put three reservations of 1/2 on one card: so widen them, where no slot is lost."""
        empty = Occupancy(self.nodes, self.packing)
        for per_card in parts:
            width = ONE // per_card
            wider = {t.bill: _widened(t.bill, width) for t in plan.trials}
            trials = [replace(trial, bill=wider[trial.bill]) for trial in plan.trials]
            seats, _ = self._first_wave(trials)
            if seats.keys() == plan.seats.keys() and all(map(empty.fits, wider.values())):
                changed = any(bill != widened for bill, widened in wider.items())
                return replace(plan, trials=trials, seats=seats, widened_to=width * changed)
        return plan


def _widened(bill: Bill, width: int) -> Bill:
    return tuple(replace(b, gpus=max(b.gpus, width)) if b.gpus else b for b in bill)


def _most_on_a_card(seats: dict[int, list[Seat]]) -> int:
    cards = Counter((s.node, card) for trial in seats.values() for s in trial for card in s.cards)
    return max(cards.values(), default=0)
