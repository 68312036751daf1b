"""Runs -> trials for a given cluster. Pure arithmetic: free slots are filled, then runs stacked."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packtune.algorithms.refusal import Refusal
from packtune.resources.bundles import ONE, Bundles, bundles_for
from packtune.resources.feasibility import placement_refusal
from packtune.resources.nodes import Node
from packtune.resources.occupancy import Occupancy, Placement
from packtune.resources.sizing import TrialCost, choose_sizing, has_real_gpus
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Packing


@dataclass(frozen=True)
class Trial:
    """A stack of runs, and what Ray reserves for it.

    `share` is what each learner may use. Spreading may widen its bundle beyond that.
    """

    runs: tuple[Run, ...]
    share: int
    bundles: Bundles

    @property
    def first_run(self) -> Run:
        """It stands for all of them, since they differ only in seed and per-run numbers."""
        return self.runs[0]


@dataclass(frozen=True)
class Plan:
    """`placements` holds, by position in `trials`, the places of those that start at once."""

    trials: list[Trial]
    placements: dict[int, list[Placement]]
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

    With `padded_size`, every stack is padded to that size, so none is split to fill a free slot.
    """

    nodes: Sequence[Node]
    packing: Packing = field(default_factory=Packing)
    costs: Mapping[str, TrialCost] = field(default_factory=dict)
    padded_size: int = 0

    def plan(self, runs: Sequence[Run]) -> Plan:
        groups, skipped = self._groups(runs)
        if not self.padded_size:
            self._split(groups)
        trials = self._trials(groups)
        placements, occupancy = self._first_wave(trials)
        waiting = [t for index, t in enumerate(trials) if index not in placements]
        blocked = waiting or [
            t for t in trials if len(t.runs) > 1 and not occupancy.fits(t.bundles)
        ]
        limit = occupancy.lacking(blocked[0].bundles) if blocked else "trials"
        plan = Plan(trials, placements, skipped, limit)
        # A capped sweep shares its cluster, and wider reservations would keep the others out.
        capped = self.packing.max_trials or self.packing.max_gpus
        most = _most_on_a_card(placements)
        spreads = range(1, most) if self.packing.spread and not capped else ()
        # Ray picks a node by its total, and keeps retrying one whose cards' leftovers add up to a
        # share that none of them holds. So among several nodes, reservations take the leftovers.
        several = sum(node.gpus > 0 for node in self.nodes) > 1
        return self._widen(plan, [*spreads, *[most] * (several and most > 0)])

    def trial(self, runs: Sequence[Run], share: int) -> Trial:
        return Trial(
            tuple(runs), share, self._bundles(runs[0], share, max(len(runs), self.padded_size))
        )

    def _bundles(self, run: Run, share: int, stack: int) -> Bundles:
        return bundles_for(run, share, stack, has_real_gpus(self.nodes))

    def _groups(self, runs: Sequence[Run]) -> tuple[list[_Group], list[tuple[Run, Refusal]]]:
        """The runs by shape, each group in as few trials as memory allows."""
        by_shape: dict[str, list[Run]] = {}
        skipped = [(run, run.config.refusals[0]) for run in runs if run.config.refusals]
        for run in runs:
            if not run.config.refusals:
                by_shape.setdefault(run.shape, []).append(run)
        groups, total, empty = [], len(runs) - len(skipped), Occupancy(self.nodes, self.packing)
        for shape, members in by_shape.items():
            first, measured = members[0], self.costs.get(shape)
            sizing = choose_sizing(
                first, self.nodes, total, self.packing, measured, self.padded_size
            )
            share, stack = sizing.share, min(sizing.max_stack, len(members))
            if refusal := placement_refusal(first, share, self._bundles(first, share, 1), empty):
                skipped += [(run, refusal) for run in members]
                continue
            while (
                stack > 1
                and not self.padded_size
                and not empty.fits(self._bundles(first, share, stack))
            ):
                stack //= 2
            groups.append(_Group(members, share, math.ceil(len(members) / stack)))
        return groups, skipped

    def _split(self, groups: list[_Group]) -> None:
        """Add trials to the groups with the largest stacks, until the last wave is full."""
        while True:
            trials = self._trials(groups)
            placements, occupancy = self._first_wave(trials)
            waves = len(placements) < len(trials)
            spare = -len(trials) % len(placements) if waves else math.inf
            heap = [(-group.stack, index) for index, group in enumerate(groups)]
            heapq.heapify(heap)
            added = 0
            while heap and added < spare:
                group = groups[(index := heapq.heappop(heap)[1])]
                stack = math.ceil(len(group.runs) / (group.trials + 1))
                bundles = self._bundles(group.runs[0], group.share, stack)
                if group.stack > 1 and (waves or occupancy.place(bundles)):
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
        return sorted(trials, key=lambda t: (-sum(b.gpus for b in t.bundles), -len(t.runs)))

    def _first_wave(self, trials: list[Trial]) -> tuple[dict[int, list[Placement]], Occupancy]:
        occupancy, placements, full = Occupancy(self.nodes, self.packing), {}, set()
        for index, trial in enumerate(trials):
            if trial.bundles not in full and (placed := occupancy.place(trial.bundles)):
                placements[index] = placed
            else:
                full.add(trial.bundles)
        return placements, occupancy

    def _widen(self, plan: Plan, parts: list[int]) -> Plan:
        """Ray fills one card before it touches the next, and takes no card index. But it cannot
        put three reservations of 1/2 on one card: so widen them, where no slot is lost."""
        empty = Occupancy(self.nodes, self.packing)
        for per_card in parts:
            width = ONE // per_card
            wider = {t.bundles: _widened(t.bundles, width) for t in plan.trials}
            trials = [replace(trial, bundles=wider[trial.bundles]) for trial in plan.trials]
            placements, _ = self._first_wave(trials)
            if placements.keys() == plan.placements.keys() and all(map(empty.fits, wider.values())):
                changed = any(bundles != widened for bundles, widened in wider.items())
                return replace(
                    plan, trials=trials, placements=placements, widened_to=width * changed
                )
        return plan


def _widened(bundles: Bundles, width: int) -> Bundles:
    return tuple(replace(b, gpus=max(b.gpus, width)) if b.gpus else b for b in bundles)


def _most_on_a_card(placements: dict[int, list[Placement]]) -> int:
    cards = Counter(
        (s.node, card) for trial in placements.values() for s in trial for card in s.cards
    )
    return max(cards.values(), default=0)
