"""Chooses the learner's GPU share and the largest stack size, for the runs of one shape."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from packtune.hyperparameters.values import parse_size
from packtune.resources.bundles import CUDA_CONTEXT, ONE, bundles_for, units
from packtune.resources.costs import TrialCost, estimated_cost
from packtune.resources.machines.nodes import Node
from packtune.resources.occupancy import slots
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.sections import Packing

CPU_STACK, GPU_STACK = 32, 1024
# Processes take turns on a card, so beyond a few, more add CUDA contexts but no throughput.
MAX_AUTO_TRIALS_PER_CARD = 8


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


def most_cpus(nodes: Sequence[Node]) -> float:
    return max(node.cpus for node in nodes)


def smallest_card(nodes: Sequence[Node]) -> int:
    """The memory of the smallest card, in bytes."""
    return min((node.gpu_memory for node in nodes if node.gpus), default=nodes[0].gpu_memory)


def is_auto(run: Run, nodes: Sequence[Node]) -> bool:
    """Whether packtune has yet to choose the learner's share on these nodes."""
    left_open = run.params.fixed_share is None and not run.params.gpu_memory and not run.on_cpu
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
    cost = measured or estimated_cost(run, real)

    def largest_stack(share: int) -> int:
        limit = padded_size or (
            (packing.max_stack or (GPU_STACK if share and real else CPU_STACK))
            if run.config.stacks
            else 1
        )
        return min(limit, cost.stack_within(memory_cap(share, card))) if share and real else limit

    if params.gpu_memory:
        share = math.ceil((parse_size(params.gpu_memory) + CUDA_CONTEXT) * ONE / card)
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
            trials = slots(
                nodes, packing, bundles_for(run, candidate, 1, real, most_cpus(nodes)), runs
            )
            trials = min(trials, math.ceil(runs / padded_size)) if padded_size else trials
            stack = min(math.ceil(runs / max(trials, 1)), largest_stack(candidate))
            throughput = cost.at_work(trials, cards) * stack / cost.iteration_seconds(stack)
            if throughput > best * 1.02:
                share, best = candidate, throughput
    return Sizing(share, padded_size or max(largest_stack(share), 1))
