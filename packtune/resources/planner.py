"""Packs runs into trials for a given cluster, by arithmetic alone: nothing is started.

Runs first spread over as many trials as fit at once, and only then share a trial as a stack.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packtune.hyperparameters.parameter import Refusal
from packtune.resources.bundles import ONE, Bundles, bundles_for
from packtune.resources.costs import TrialCost
from packtune.resources.feasibility import placement_refusal
from packtune.resources.machines.nodes import Node
from packtune.resources.occupancy import Occupancy, Placement
from packtune.resources.sizing import choose_sizing, has_real_gpus, most_cpus
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import Packing


@dataclass(frozen=True)
class Trial:
    """A planned trial: a stack of runs, and what Ray reserves for it.

    `share` is the part of a GPU that each learner may use, in units of 1 / ONE. Its bundle may
    reserve more than that, to spread trials over the cards.
    """

    runs: tuple[Run, ...]
    share: int
    bundles: Bundles

    @property
    def first_run(self) -> Run:
        """A representative of the stack, whose runs differ only in seed and per-run numbers."""
        return self.runs[0]


@dataclass(frozen=True)
class Plan:
    """The trials that train a set of runs, and the runs that are skipped as untrainable.

    `placements` holds, by position in `trials`, the placements of those that start at once.
    `limited_by` names what keeps more from starting: 'GPU', 'CPU', 'memory' or 'trials'.
    `widened_to` is the share up to which smaller GPU reservations were raised, or 0 if none was.
    """

    trials: list[Trial]
    placements: dict[int, list[Placement]]
    skipped: list[tuple[Run, Refusal]]
    limited_by: str
    widened_to: int = 0


@dataclass
class _Group:
    """Runs of one shape, and the number of trials over which they are divided."""

    runs: list[Run]
    share: int
    trials: int

    @property
    def stack(self) -> int:
        return math.ceil(len(self.runs) / self.trials)


@dataclass(frozen=True)
class Planner:
    """Decides which runs share a trial, and what each trial reserves on these nodes.

    `costs` holds the measured cost of each shape, where there is one.

    With `padded_size`, every stack is padded to that size, so none is split to fill a free slot.
    """

    nodes: Sequence[Node]
    packing: Packing = field(default_factory=Packing)
    costs: Mapping[str, TrialCost] = field(default_factory=dict)
    padded_size: int = 0

    def plan(self, runs: Sequence[Run]) -> Plan:
        groups, skipped = self._groups(runs)
        if not self.padded_size:
            # What `auto` put on the CPUs takes the room that the others leave.
            first = [group for group in groups if not group.runs[0].on_cpu]
            self._split(first, [])
            self._split([each for each in groups if each.runs[0].on_cpu], self._trials(first))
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
        parts = list(range(1, most)) if self.packing.spread and not capped else []
        # Ray picks a node by its total free GPU, and keeps retrying one whose cards' leftovers add
        # up to a share that no single card has free. So with several GPU nodes, reservations are
        # widened to use up the leftovers.
        several_gpu_nodes = sum(node.gpus > 0 for node in self.nodes) > 1
        if several_gpu_nodes and most > 0:
            parts.append(most)
        return self._widen(plan, parts)

    def trial(self, runs: Sequence[Run], share: int) -> Trial:
        """One trial that trains exactly these runs, with `share` for each learner."""
        return Trial(
            tuple(runs), share, self._bundles(runs[0], share, max(len(runs), self.padded_size))
        )

    def _bundles(self, run: Run, share: int, stack: int) -> Bundles:
        return bundles_for(run, share, stack, has_real_gpus(self.nodes), most_cpus(self.nodes))

    def _groups(self, runs: Sequence[Run]) -> tuple[list[_Group], list[tuple[Run, Refusal]]]:
        """Group the runs by shape, in as few trials as memory allows. Also returns the skipped."""
        by_shape: dict[str, list[Run]] = {}
        skipped = [(run, run.config.refusals[0]) for run in runs if run.config.refusals]
        for run in runs:
            if not run.config.refusals:
                by_shape.setdefault(run.shape, []).append(run)
        groups, empty = [], Occupancy(self.nodes, self.packing)
        total = sum(len(members) for members in by_shape.values() if not members[0].on_cpu)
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

    def _split(self, groups: list[_Group], others: list[Trial]) -> None:
        """Add trials to the groups with the largest stacks, until the last wave is full.

        A wave is as many trials as run at once, beside the first wave of `others`.
        """
        taken = list(self._first_wave(others)[0].values())
        while groups:
            trials = self._trials(groups)
            placements, occupancy = self._first_wave(trials, taken)
            if not placements:
                return
            several_waves = len(placements) < len(trials)
            free_in_last_wave = -len(trials) % len(placements) if several_waves else math.inf
            heap = [(-group.stack, index) for index, group in enumerate(groups)]
            heapq.heapify(heap)
            added = 0
            while heap and added < free_in_last_wave:
                group = groups[(index := heapq.heappop(heap)[1])]
                stack = math.ceil(len(group.runs) / (group.trials + 1))
                bundles = self._bundles(group.runs[0], group.share, stack)
                if group.stack > 1 and (several_waves or occupancy.place(bundles)):
                    group.trials += 1
                    added += 1
                    heapq.heappush(heap, (-group.stack, index))
            # Smaller stacks reserve less memory, which can make room for yet more trials.
            if several_waves or not added:
                return

    def _trials(self, groups: list[_Group]) -> list[Trial]:
        """Divide each group into its trials, and order them with the largest GPU need first.

        Runs are dealt round-robin, so that each stack gets both fast and slow configs.
        """
        trials = [
            self.trial(group.runs[index :: group.trials], group.share)
            for group in groups
            for index in range(group.trials)
        ]
        return sorted(trials, key=lambda t: (-sum(b.gpus for b in t.bundles), -len(t.runs)))

    def _first_wave(
        self, trials: list[Trial], taken: Sequence[list[Placement]] = ()
    ) -> tuple[dict[int, list[Placement]], Occupancy]:
        """Place trials beside what is `taken`. Returns placements by index, and the occupancy."""
        occupancy, placements, full = Occupancy(self.nodes, self.packing, taken), {}, set()
        for index, trial in enumerate(trials):
            if trial.bundles not in full and (placed := occupancy.place(trial.bundles)):
                placements[index] = placed
            else:
                full.add(trial.bundles)
        return placements, occupancy

    def _widen(self, plan: Plan, parts: list[int]) -> Plan:
        """Spread trials over the cards by raising their GPU reservations.

        Ray fills one card before it touches the next, and takes no card index. But it cannot put
        three reservations of 1/2 on one card. So reservations are raised to 1/n, for the first n in
        `parts` with which the same trials still start at once.
        """
        empty = Occupancy(self.nodes, self.packing)
        for per_card in parts:
            width = ONE // per_card
            wider = {t.bundles: _widened(t.bundles, width) for t in plan.trials}
            trials = [replace(trial, bundles=wider[trial.bundles]) for trial in plan.trials]
            placements, _ = self._first_wave(trials)
            if placements.keys() == plan.placements.keys() and all(map(empty.fits, wider.values())):
                changed = any(bundles != widened for bundles, widened in wider.items())
                return replace(
                    plan, trials=trials, placements=placements, widened_to=width if changed else 0
                )
        return plan


def _widened(bundles: Bundles, width: int) -> Bundles:
    return tuple(replace(b, gpus=max(b.gpus, width)) if b.gpus else b for b in bundles)


def _most_on_a_card(placements: dict[int, list[Placement]]) -> int:
    cards = Counter(
        (placement.node, card)
        for trial in placements.values()
        for placement in trial
        for card in placement.cards
    )
    return max(cards.values(), default=0)
