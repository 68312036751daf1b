"""A plan as data and as text."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from packtune.analysis.verdicts import plural
from packtune.resources import advice
from packtune.resources.bundles import ONE, itemise
from packtune.resources.planner import Plan, Planner, Trial
from packtune.resources.sizing import is_auto
from packtune.search_spaces.values import format_size
from packtune.sweeps.preparation import Prepared

_BAR, _SHOWN = 40, 16
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


def _kinds(planner: Planner, plan: Plan) -> list[tuple[Trial, int]]:
    """One trial of each kind, as it asks before it is widened, with how many there are."""
    samples = {(t.config.engine, t.share, t.bill, len(t.runs)): t for t in plan.trials}
    counts = Counter((t.config.engine, t.share, t.bill, len(t.runs)) for t in plan.trials)
    return [(planner.trial(t.runs, t.share), counts[kind]) for kind, t in samples.items()]


def plan_data(prepared: Prepared, planner: Planner, plan: Plan) -> dict[str, Any]:
    reasons = Counter(refusal.reason for _, refusal in plan.skipped)
    return {
        "configs": len(prepared.configs),
        "runs": len(prepared.configs) * len(prepared.spec.seeds),
        "reruns": sum(len(trial.runs) for trial in plan.trials) * prepared.spec.checks.reruns,
        "trials": len(plan.trials),
        "concurrent_trials": len(plan.seats),
        "limited_by": plan.limited_by,
        "simulated": any(node.simulated for node in planner.nodes),
        "trial_kinds": [
            {
                "trials": count,
                "engine": trial.config.engine,
                "runs_each": len(trial.runs),
                "bundles": [bundle.for_ray() for bundle in trial.bill],
            }
            for trial, count in _kinds(planner, plan)
        ],
        "widened_to": plan.widened_to / ONE or None,
        "skipped": [{"runs": count, "reason": reason} for reason, count in reasons.items()],
        "hint": advice.hint(planner, plan),
        "warnings": prepared.warnings + advice.warnings(planner, plan),
    }


def plan_lines(prepared: Prepared, planner: Planner, plan: Plan) -> Iterator[str]:
    data, spec = plan_data(prepared, planner, plan), prepared.spec
    yield (
        f"{spec.name}: {plural(data['configs'], 'config')} x {plural(len(spec.seeds), 'seed')} = "
        f"{plural(data['runs'], 'run')} in {plural(data['trials'], 'trial')}"
    ) + (f", then {plural(data['reruns'], 'rerun')}" if data["reruns"] else "")
    limit = "the number of trials" if plan.limited_by == "trials" else plan.limited_by
    yield f"{plural(len(plan.seats), 'trial')} at once, limited by {limit}"
    kinds = _kinds(planner, plan)
    for trial, count in kinds[:_SHOWN]:
        trials = plural(count, f"{trial.config.engine} trial")
        yield f"\n{trials} of {plural(len(trial.runs), 'run')}:"
        for resource in ("GPU",) * any(b.gpus for b in trial.bill) + ("CPU", "memory"):
            yield f"  {resource:<7}{itemise(trial.bill, resource)}"
    yield from [f"... and {len(kinds) - _SHOWN} more kinds"] * (len(kinds) > _SHOWN)
    yield from _occupancy(planner, plan)
    notes = [
        f"skipped: {plural(each['runs'], 'run')}: {each['reason']}" for each in data["skipped"]
    ]
    notes = notes[:_SHOWN]
    if any(is_auto(trial.config, planner.nodes) for trial, _ in kinds):
        notes.append("num_gpus is auto: shares are estimates, which a run replaces by measuring")
    if spec.search.method == "optuna":
        notes.append("Optuna suggests a batch at a time; the trials above are those of one batch")
    if plan.widened_to:
        notes.append(
            f"smaller shares are reserved as {plan.widened_to / ONE:g}, so that Ray uses every "
            "card; each may still allocate only its own share"
        )
    notes += [f"hint: {data['hint']}"] * bool(data["hint"])
    notes += [f"warning: {warning}" for warning in data["warnings"]]
    yield from [""] * bool(notes) + notes


def _occupancy(planner: Planner, plan: Plan) -> Iterator[str]:
    """A bar for each card, with a letter for each trial."""
    for node in planner.nodes[:_SHOWN]:
        seats = [
            (_LETTERS[order % len(_LETTERS)], seat)
            for order, trial in enumerate(plan.seats.values())
            for seat in trial
            if seat.node == node.name
        ]
        cpus = sum(seat.bundle.cpus for _, seat in seats) / ONE
        memory = format_size(sum(seat.bundle.memory for _, seat in seats))
        memory += f" of {format_size(node.memory)}" if node.memory else ""
        simulated = "; its GPUs are simulated" * node.simulated
        yield f"\n{node.name[:16]}: {cpus:g} of {node.cpus:g} CPUs, {memory}{simulated}"
        for card in range(node.gpus):
            bar, used = "", 0
            for letter, seat in seats:
                if card in seat.cards:
                    used += min(seat.bundle.gpus, ONE)
                    bar = bar.ljust(round(used * _BAR / ONE), letter)
            yield f"  GPU {card:<2} [{bar.ljust(_BAR, '.')}] {used / ONE:g}"
    if len(planner.nodes) > _SHOWN:
        yield f"\n... and {len(planner.nodes) - _SHOWN} more nodes"
