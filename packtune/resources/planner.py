"""Packs runs into trials for a given cluster, by arithmetic alone: nothing is started.

Runs first spread over as many trials as fit at once, and only then share a trial as a stack.
"""

import heapq
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from packtune.hyperparameters.parameter import Refusal
from packtune.hyperparameters.values import parse_size
from packtune.resources.bundles import CUDA_CONTEXT, ONE, Bundles, bundles_for, memory_cap, units
from packtune.resources.costs import TrialCost, estimated_cost
from packtune.resources.feasibility import placement_refusal
from packtune.resources.machines.nodes import Node, has_real_gpus, most_cpus, smallest_card
from packtune.resources.occupancy import Occupancy, Placement
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import Packing

CPU_STACK, GPU_STACK = 32, 1024
# Processes take turns on a card, so beyond a few, more add CUDA contexts but no throughput.
MAX_AUTO_TRIALS_PER_CARD = 8
# A simulator's memory cannot be estimated, so a stack keeps to a size that is usual for one.
SIMULATED_ENVS = 8192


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

    def occupancy(self, taken: Sequence[list[Placement]] = ()) -> Occupancy:
        """These nodes under the sweep's caps, empty but for what is `taken`."""
        return Occupancy(self.nodes, self.packing, taken)

    def cost(self, run: Run) -> TrialCost:
        is_on_gpu = not run.on_cpu and has_real_gpus(self.nodes)
        return self.costs.get(run.shape) or estimated_cost(run, is_on_gpu)

    def sizing(self, run: Run, runs: int) -> tuple[int, int]:
        """Choose the learner's GPU share, and the largest stack, for runs of the shape of `run`.

        Where the spec leaves the share open, it is the one with the best predicted throughput.
        `runs` counts all runs that compete for the cluster.
        """
        params, nodes, padded_size, cost = run.params, self.nodes, self.padded_size, self.cost(run)
        card, real = smallest_card(nodes), has_real_gpus(nodes)

        def largest_stack(share: int) -> int:
            on_card = share and real
            usual = self.packing.max_stack or (GPU_STACK if on_card else CPU_STACK)
            if run.env.facts.simulation and not self.packing.max_stack:
                usual = min(usual, max(SIMULATED_ENVS // params.num_envs_per_env_runner, 1))
            limit = padded_size or (usual if run.config.stacks else 1)
            return min(limit, cost.stack_within(memory_cap(share, card))) if on_card else limit

        if params.gpu_memory:
            share = math.ceil((parse_size(params.gpu_memory) + CUDA_CONTEXT) * ONE / card)
        elif _is_left_open(run, nodes) and (facts := run.env.facts).simulation:
            share = ONE if facts.needs_gpu or facts.uses_jax else 0
        elif not is_auto(run, nodes):
            share = units(params.fixed_share or 0)
        elif params.num_learners > 1 or any(node.exclusive for node in nodes):
            share = ONE
        else:
            for_runners = params.remote_runners * units(params.num_gpus_per_env_runner) % ONE
            cards, share, best = sum(node.gpus for node in nodes), ONE - for_runners, 0.0
            for per_card in range(1, MAX_AUTO_TRIALS_PER_CARD + 1):
                candidate = ONE // per_card - for_runners
                if candidate <= 0 or largest_stack(candidate) < max(padded_size, 1):
                    break
                trials = self.occupancy().fill(self._bundles(run, candidate, 1), runs)
                trials = min(trials, math.ceil(runs / padded_size)) if padded_size else trials
                stack = min(math.ceil(runs / max(trials, 1)), largest_stack(candidate))
                throughput = cost.at_work(trials, cards) * stack / cost.iteration_seconds(stack)
                if throughput > best * 1.02:
                    share, best = candidate, throughput
        return share, padded_size or max(largest_stack(share), 1)

    def _bundles(self, run: Run, share: int, stack: int) -> Bundles:
        return bundles_for(run, share, stack, has_real_gpus(self.nodes), most_cpus(self.nodes))

    def _groups(self, runs: Sequence[Run]) -> tuple[list[_Group], list[tuple[Run, Refusal]]]:
        """Group the runs by shape, in as few trials as memory allows. Also returns the skipped."""
        by_shape: dict[tuple[object, ...], list[Run]] = {}
        skipped = [(run, run.config.refusals[0]) for run in runs if run.config.refusals]
        for run in runs:
            if not run.config.refusals:
                prescribed = (run.stack, run.rerun) if run.stack else ()
                by_shape.setdefault((run.shape, *prescribed), []).append(run)
        groups, empty = [], self.occupancy()
        total = sum(len(members) for members in by_shape.values() if not members[0].on_cpu)
        for members in by_shape.values():
            first = members[0]
            share, max_stack = self.sizing(first, total)
            stack = len(members) if first.stack else min(max_stack, len(members))
            if first.stack:
                members.sort(key=lambda run: run.stack.index(run.run_id))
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
        may_split = [index for index, group in enumerate(groups) if not group.runs[0].stack]
        while groups:
            trials = self._trials(groups)
            placements, occupancy = self._first_wave(trials, taken)
            if not placements:
                return
            several_waves = len(placements) < len(trials)
            free_in_last_wave = -len(trials) % len(placements) if several_waves else math.inf
            heap = [(-groups[index].stack, index) for index in may_split]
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
        occupancy, placements, full = self.occupancy(taken), {}, set()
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
        empty = self.occupancy()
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


def is_auto(run: Run, nodes: Sequence[Node]) -> bool:
    """Whether packtune has yet to choose the learner's share on these nodes.

    A simulator gets a whole card or none, since torch cannot measure what memory it takes.
    """
    return _is_left_open(run, nodes) and not run.env.facts.simulation


def _is_left_open(run: Run, nodes: Sequence[Node]) -> bool:
    left_open = run.params.fixed_share is None and not run.params.gpu_memory and not run.on_cpu
    return left_open and any(node.gpus for node in nodes)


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
