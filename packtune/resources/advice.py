"""Hints and warnings about a plan."""

from collections import Counter
from dataclasses import replace
from typing import Any

from packtune.resources.bundles import ONE
from packtune.resources.occupancy import slots
from packtune.resources.planner import Plan, Planner

# A hint lowers a share by at most this fraction of it.
_SMALL_CHANGE = 1 / 3


def hint(planner: Planner, plan: Plan) -> str | None:
    """Suggest a small change that would run more trials of the commonest kind at once, if any."""
    if not plan.trials or plan.limited_by == "trials":
        return None
    kinds = Counter((trial.first_run.shape, trial.share) for trial in plan.trials)
    kind = kinds.most_common(1)[0][0]
    sample = next(trial for trial in plan.trials if (trial.first_run.shape, trial.share) == kind)
    runs = sum(len(trial.runs) for trial in plan.trials)

    def at_once(share: int, **unlimited: Any) -> int:
        bundles = planner.trial(sample.runs, share).bundles
        return slots(
            planner.nodes, planner.packing, tuple(replace(b, **unlimited) for b in bundles), runs
        )

    current = at_once(sample.share)
    if plan.limited_by == "GPU" and sample.share <= ONE:
        lowest = round(sample.share * (1 - _SMALL_CHANGE))
        shares = {ONE // parts for parts in range(2, 33)} | set(range(500, ONE, 500))
        for share in sorted((s for s in shares if lowest <= s < sample.share), reverse=True):
            if (more := at_once(share)) > current:
                return (
                    f"num_gpus {share / ONE:g} would fit {more} trials at once instead of {current}"
                )
    if (
        plan.limited_by == "CPU"
        and sample.share
        and (more := at_once(sample.share, cpus=0)) > current
    ):
        return (
            f"the cards have room for {more} trials, the CPUs for {current}: lower "
            "num_cpus_for_main_process or num_cpus_per_env_runner, or add CPUs"
        )
    if plan.limited_by == "memory" and len(sample.runs) > 1:
        return "a lower packing.max_stack makes each trial reserve less memory"
    return None


def warnings(planner: Planner, plan: Plan) -> list[str]:
    """Warn of GPU shares that would leave cards idle, or fail on a card in exclusive mode."""
    shares = {bundle.gpus for trial in plan.trials for bundle in trial.bundles}
    messages = []
    if any(share > ONE for share in shares):
        messages.append(
            "a process computes on one card, so any others that it reserves stay idle; "
            "to train on several cards, use num_learners"
        )
    return messages + [
        f"a card of {node.name} is in an exclusive compute mode and no MPS server runs, so a "
        "second process on it will fail: give each process a whole card, or start MPS"
        for node in planner.nodes
        if node.exclusive and any(0 < share < ONE for share in shares)
    ]
