"""Predicts whether the CPUs, the cards or both end a sweep soonest, for `num_gpus: auto`.

A run's bits depend on its kind of device. Configs are compared seed by seed, so where both kinds
are used, it is the seeds that are divided, alike for every config of a shape.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from packtune.hyperparameters.parameter import Role
from packtune.resources.bundles import Bundles
from packtune.resources.costs import LOAD_LAG_SECONDS, LOAD_SECONDS, START_SECONDS, TIMED_ITERATIONS
from packtune.resources.feasibility import placement_refusal
from packtune.resources.machines.nodes import has_real_gpus
from packtune.resources.planner import Planner, is_auto
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec

MEASURED_STACKS = {"gpu": 256, "cpu": 8}
"""A card takes about as long for a few runs as for one, so its cost a run shows only in many."""
MEASURING_PART = 0.1
"""The most of a sweep's predicted time that may go on measuring. Compiling is not counted."""
# Two to warm up and those that are timed, for a lone run and then for a stack.
_MEASURED_ITERATIONS = 2 + TIMED_ITERATIONS
# Both kinds of device are used only if that takes at most this part of the better one's time.
_WORTH_MIXING = 0.9
# The seeds are divided in steps of one part in this many.
_DIVISIONS = 16
_ITERATIONS_IF_UNBOUNDED = 100


def on_cpu(run: Run) -> Run:
    return replace(run, on_cpu=True)


@dataclass(frozen=True)
class DeviceSplit:
    """The seeds of one shape that train on the CPUs, and the predicted time until all have."""

    cpu_seeds: frozenset[int]
    seconds: float


@dataclass(frozen=True)
class DeviceSplitter:
    """Decides which of `runs` train on the CPUs and which on the cards, from the planner's costs.

    The runs start together. An adaptive search trains `batches` such sets, one after another.
    """

    planner: Planner
    spec: Spec
    runs: Sequence[Run]
    batches: float = 1

    @cached_property
    def _by_shape(self) -> dict[str, list[Run]]:
        shapes: dict[str, list[Run]] = {}
        for run in self.runs:
            if is_auto(run, self.planner.nodes) and not run.config.refusals:
                shapes.setdefault(run.shape, []).append(run)
        return shapes

    @cached_property
    def chosen(self) -> dict[str, DeviceSplit]:
        """The quickest split for each shape of run whose GPU share is `auto`."""
        return {shape: self._choose(runs) for shape, runs in self._by_shape.items()}

    def placed(self, run: Run) -> Run:
        split = self.chosen.get(run.shape)
        return on_cpu(run) if split and run.seed in split.cpu_seeds else run

    @property
    def measuring_seconds(self) -> float:
        """How long the sweep may spend on measuring costs before it trains."""
        # Each shape's prediction already allows for the others, so the longest is the sweep's.
        predicted = filter(math.isfinite, map(_seconds, self.chosen.values()))
        return MEASURING_PART * max(predicted, default=0)

    def worth_measuring(self) -> list[list[Run]]:
        """The stacks to measure, from the commonest shape on, as far as the time allows.

        A measured CPU says little beside a card that is only estimated, so the card comes first.
        A lone run that must have a card leaves nothing to choose.
        """
        if len(self.runs) == 1 and not self._may_use_cpus(self.runs[0]):
            return []
        cards, stacks = sum(node.gpus for node in self.planner.nodes), []
        spent = dict.fromkeys(MEASURED_STACKS, 0.0)
        for runs in sorted(self._by_shape.values(), key=len, reverse=True):
            for kind, most in MEASURED_STACKS.items():
                stack = runs[: most if runs[0].config.stacks else 1]
                if kind == "cpu":
                    stack = [on_cpu(run) for run in stack if self._may_use_cpus(run)]
                if not stack or stack[0].shape in self.planner.costs:
                    continue
                cost = self.planner.cost(stack[0])
                seconds = START_SECONDS[kind] + _MEASURED_ITERATIONS * sum(
                    map(cost.iteration_seconds, {1, len(stack)})
                )
                seconds += LOAD_LAG_SECONDS + LOAD_SECONDS if kind == "gpu" else 0
                if max(seconds, spent[kind] + seconds / cards) > self.measuring_seconds:
                    break
                spent[kind] += seconds / cards
                stacks.append(stack)
        return stacks

    def _may_use_cpus(self, run: Run) -> bool:
        """Whether a run may move to the CPUs without changing what the sweep compares.

        It may not if the sweep searches precisions or shares, or stops its runs by the clock.
        """
        spec, params, planner = self.spec, run.params, self.planner
        modes = params.learner_precisions | {"inference_precision": params.inference_precision}
        compares_devices = any(
            name in modes or params.role(name) == Role.RESERVATION for name in spec.searched
        )
        if compares_devices or spec.stop.seconds or spec.packing.accelerator:
            return False
        if set(modes.values()) != {"fp32"} or not has_real_gpus(planner.nodes):
            return False
        bundles = planner.trial([run], 0).bundles
        needs_gpu = any(bundle.gpus for bundle in bundles)
        return not needs_gpu and not placement_refusal(run, 0, bundles, planner.occupancy())

    def _choose(self, runs: list[Run]) -> DeviceSplit:
        on_cards = _Pool(self, runs[0], len(runs))
        cards_only = DeviceSplit(frozenset(), on_cards.seconds(1))
        if not self._may_use_cpus(runs[0]):
            return cards_only
        counts = Counter(run.seed for run in runs)
        seeds, cpus = sorted(counts, reverse=True), _Pool(self, on_cpu(runs[0]), len(runs))
        best = min(DeviceSplit(frozenset(seeds), cpus.seconds(1)), cards_only, key=_seconds)
        leftover = replace(cpus, beside=on_cards)
        mixed = []
        for count in {len(seeds) * step // _DIVISIONS for step in range(1, _DIVISIONS)} - {0}:
            part = sum(counts[seed] for seed in seeds[:count]) / len(runs)
            seconds = max(leftover.seconds(part), on_cards.seconds(1 - part))
            if seconds <= _WORTH_MIXING * best.seconds:
                mixed.append(DeviceSplit(frozenset(seeds[:count]), seconds))
        return min(mixed, key=_seconds, default=best)


def _seconds(split: DeviceSplit) -> float:
    return split.seconds


@dataclass(frozen=True)
class _Pool:
    """The CPUs or the cards, as a place for `count` runs like `run`.

    All the sweep's other runs count as more shapes like this one, which compete for the same room.
    `beside` is a pool whose trials take their room first.
    """

    splitter: DeviceSplitter
    run: Run
    count: int
    beside: "_Pool | None" = None

    @cached_property
    def trial(self) -> tuple[Bundles, int]:
        """What a trial reserves, and its largest stack."""
        share, max_stack = self.splitter.planner.sizing(self.run, len(self.splitter.runs))
        return self.splitter.planner.trial([self.run], share).bundles, max_stack

    @cached_property
    def _slots(self) -> int:
        occupancy = self.splitter.planner.occupancy()
        if self.beside:
            occupancy.fill(self.beside.trial[0], len(self.splitter.runs))
        return occupancy.fill(self.trial[0], len(self.splitter.runs))

    def seconds(self, part: float) -> float:
        """The predicted time to train this fraction of the runs here."""
        if not self._slots:
            return math.inf
        splitter, cost = self.splitter, self.splitter.planner.cost(self.run)
        total, count, stop = len(splitter.runs) * part, self.count * part, splitter.spec.stop
        trials = max(total / count * math.ceil(count / self.trial[1]), min(self._slots, total))
        cards = sum(node.gpus for node in splitter.planner.nodes)
        turns = max(trials / cost.at_work(min(self._slots, trials), cards), 1)
        each = cost.iteration_seconds(math.ceil(total / trials))
        bounds = [
            stop.iterations,
            stop.steps and stop.steps / (cost.steps or self.run.params.batch_rows),
            stop.seconds and stop.seconds / each,
        ]
        iterations = math.ceil(min(filter(None, bounds), default=_ITERATIONS_IF_UNBOUNDED))
        start = START_SECONDS["cpu" if self.run.on_cpu else "gpu"]
        return start + splitter.batches * turns * iterations * each
