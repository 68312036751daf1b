"""Chooses the learner's GPU share and the largest stack size, for the runs of one shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from packtune.algorithms.common import AlgorithmParams
from packtune.algorithms.values import MIB, parse_size
from packtune.resources.bundles import CUDA_CONTEXT, ONE, bundles_for, units
from packtune.resources.footprint import engine_footprint
from packtune.resources.nodes import Node
from packtune.resources.occupancy import slots
from packtune.search_spaces.configs import Run
from packtune.search_spaces.spec import Packing

CPU_STACK, GPU_STACK = 32, 1024
# Processes take turns on a card, so beyond a few, more add CUDA contexts but no throughput.
MAX_AUTO_TRIALS_PER_CARD = 8
# A stack is sized to this fraction of its memory cap, since the allocator fragments.
_USABLE_FRACTION = 0.8
# What torch's matrix libraries take from the allocator before any run does.
_WORKSPACES = 96 * MIB


@dataclass(frozen=True)
class Measurement:
    """What a short trial of `stack` runs measured: seconds per iteration and peak GPU memory."""

    stack: int
    seconds: float
    peak_memory: int


@dataclass(frozen=True)
class TrialCost:
    """A linear model of a trial's time per iteration and its GPU memory, by stack size.

    `load` is the part of the time that one trial keeps the card busy; 0 where unknown.
    """

    memory: float
    memory_per_run: float
    seconds: float = 1.0
    seconds_per_run: float = 1.0
    load: float = 0.0

    @staticmethod
    def fit(small: Measurement, large: Measurement, load: float) -> "TrialCost":
        """Fit the model through the measurements of a small and a large stack."""
        extra = max(large.stack - small.stack, 1)
        memory = max(large.peak_memory - small.peak_memory, 0) / extra
        seconds = max(large.seconds - small.seconds, 0) / extra
        return TrialCost(
            memory=max(small.peak_memory - memory * small.stack, 0),
            memory_per_run=memory,
            seconds=max(small.seconds - seconds * small.stack, 1e-9),
            seconds_per_run=seconds,
            load=load,
        )

    def stack_within(self, cap: float) -> int:
        """The largest stack that fits `cap` bytes of GPU memory, with room for fragmentation."""
        return int((cap * _USABLE_FRACTION - self.memory) / max(self.memory_per_run, 1))


@dataclass(frozen=True)
class Sizing:
    """A learner's GPU share, in units of 1 / ONE, and the most runs that one trial may stack."""

    share: int
    max_stack: int


def memory_cap(share: int, card_memory: int) -> int:
    """Bytes that torch may allocate on a card under a share."""
    return min(share, ONE) * card_memory // ONE - CUDA_CONTEXT


def has_real_gpus(nodes: Sequence[Node]) -> bool:
    return any(node.gpus and not node.simulated for node in nodes)


def smallest_card(nodes: Sequence[Node]) -> int:
    """The memory of the smallest card, in bytes."""
    return min((node.gpu_memory for node in nodes if node.gpus), default=nodes[0].gpu_memory)


def is_auto(params: AlgorithmParams, nodes: Sequence[Node]) -> bool:
    """Whether packtune chooses the learner's share on these nodes."""
    left_open = params.fixed_share is None and not params.gpu_memory
    return left_open and any(node.gpus for node in nodes)


def choose_sizing(
    run: Run,
    nodes: Sequence[Node],
    runs: int,
    packing: Packing,
    measured: TrialCost | None = None,
    padded_size: int = 0,
) -> Sizing:
    """Choose the GPU share and the stack limit for runs of the same shape as `run`.

    Where the spec leaves the share open, it is the one with the best predicted throughput. `runs`
    counts all runs that compete for the cluster. Without `measured`, the cost is estimated.
    """
    params, card, real = run.params, smallest_card(nodes), has_real_gpus(nodes)
    cost = measured or TrialCost(_WORKSPACES, engine_footprint(run).tensors)

    def largest_stack(share: int) -> int:
        limit = padded_size or (
            (packing.max_stack or (GPU_STACK if share and real else CPU_STACK))
            if run.config.stacks
            else 1
        )
        return min(limit, cost.stack_within(memory_cap(share, card))) if share and real else limit

    if params.gpu_memory:
        share = math.ceil((parse_size(params.gpu_memory) + CUDA_CONTEXT) * ONE / card)
    elif not is_auto(params, nodes):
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
            trials = slots(nodes, packing, bundles_for(run, candidate, 1, real), runs)
            trials = min(trials, math.ceil(runs / padded_size)) if padded_size else trials
            stack = min(math.ceil(runs / max(trials, 1)), largest_stack(candidate))
            working = min(trials, cards / cost.load) if cost.load else trials
            throughput = working * stack / (cost.seconds + cost.seconds_per_run * stack)
            if throughput > best * 1.02:
                share, best = candidate, throughput
    return Sizing(share, padded_size or max(largest_stack(share), 1))
