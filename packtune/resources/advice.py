"""The hints and warnings that `plan` and `run` print about how trials are packed."""

import math
from collections import Counter
from dataclasses import replace
from typing import Any

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.own_trainers import OwnParams
from packtune.resources.bundles import ONE, env_processes
from packtune.resources.machines.nodes import most_cpus
from packtune.resources.planner import Plan, Planner

# A hint lowers a share by at most this fraction of it.
_SMALL_CHANGE = 1 / 3
# A trip to an env process costs about a fifth of this.
SLOW_STEP = 250e-6
_MOST_HINTED = 32


def hint(planner: Planner, plan: Plan) -> str | None:
    """Suggest a small change that would run more trials of the commonest kind at once, if any."""
    if plan.trials and (advice := _process_hint(planner, plan)):
        return advice
    if not plan.trials or plan.limited_by == "trials":
        return None
    kinds = Counter((trial.first_run.shape, trial.share) for trial in plan.trials)
    kind = kinds.most_common(1)[0][0]
    sample = next(trial for trial in plan.trials if (trial.first_run.shape, trial.share) == kind)
    runs = sum(len(trial.runs) for trial in plan.trials)

    def at_once(share: int, **unlimited: Any) -> int:
        bundles = planner.trial(sample.runs, share).bundles
        return planner.occupancy().fill(tuple(replace(b, **unlimited) for b in bundles), runs)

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


def _process_hint(planner: Planner, plan: Plan) -> str | None:
    """Suggest `num_env_processes` for a slow env, if CPUs are idle or the env mostly waits."""
    trial = max(plan.trials, key=lambda each: each.first_run.env.facts.step_time)
    run, (seconds, computing) = trial.first_run, trial.first_run.env.facts.step_time
    if (
        seconds < SLOW_STEP
        or not run.config.engine.has_env_processes
        or run.params.num_env_processes
        or _steps_on_the_device(run.env.facts)
    ):
        return None
    envs = len(trial.runs) * (1 if run.env.facts.is_vector else run.params.num_envs_per_env_runner)
    cpus = sum(node.cpus for node in planner.nodes) / max(len(plan.placements), 1)
    each = min(max(math.ceil(10 * computing / seconds) / 10, 0.1), 1)
    processes = min(envs, int(min(cpus, most_cpus(planner.nodes)) / each), _MOST_HINTED)
    if processes < 2:
        return None
    share = f", and num_cpus_per_env_process {each:g} since it mostly waits" if each <= 0.5 else ""
    return (
        f"a step of the env takes {seconds * 1000:.2g} ms: set num_env_processes {processes} to "
        f"step that many envs at once{share}"
    )


def _steps_on_the_device(env: EnvFacts) -> bool:
    """Whether it is a batched simulator, which takes no env processes."""
    return bool(env.is_jax or env.simulation or (env.agents and env.is_vector))


def warnings(planner: Planner, plan: Plan) -> list[str]:
    """Warn of GPU shares that would leave cards idle, or fail on a card in exclusive mode."""
    shares = {bundle.gpus for trial in plan.trials for bundle in trial.bundles}
    messages = []
    if any(share > ONE for share in shares):
        messages.append(
            "a process computes on one card, so any others that it reserves stay idle; "
            "to train on several cards, use num_learners"
        )
    kinds = (trial.first_run.params for trial in plan.trials)
    unshared = (isinstance(each, OwnParams) and "num_gpus" not in each.given for each in kinds)
    if shares == {0} and all(unshared) and any(node.gpus for node in planner.nodes):
        messages.append("your trainer sees no GPU until params gives it a share: num_gpus: 0.25")
    for trial in plan.trials:
        processes = env_processes(trial.first_run, len(trial.runs))
        if processes * trial.first_run.params.num_cpus_per_env_process > most_cpus(planner.nodes):
            messages.append(
                f"{processes} env processes share the {most_cpus(planner.nodes):g} CPUs of a node, "
                "which pays only if the env mostly waits; if so, lower num_cpus_per_env_process"
            )
            break
    return messages + [
        f"a card of {node.name} is in an exclusive compute mode and no MPS server runs, so a "
        "second process on it will fail: give each process a whole card, or start MPS"
        for node in planner.nodes
        if node.exclusive and any(0 < share < ONE for share in shares)
    ]
