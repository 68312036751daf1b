"""`packtune plan`: plans a sweep for real or described nodes, and shows it as data and text."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from packtune.analysis.display import plural, printable
from packtune.analysis.report.side_effects import side_effects
from packtune.cluster.connection import Cluster, RayOptions
from packtune.cluster.slurm.granted import granted_machine
from packtune.errors import BadInput
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.hyperparameters.groups.groupings import listed, named_members
from packtune.hyperparameters.values import format_size
from packtune.resources import advice
from packtune.resources.bundles import ONE, itemise
from packtune.resources.machines.nodes import describe_nodes, this_machine
from packtune.resources.planner import Plan, Planner, Trial, is_auto
from packtune.search_spaces.reading.document import SpecSource
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.preparation.spec_warnings import packing_warnings, preset_hint
from packtune.sweeps.preparation.wall_clock import estimate_wall_clock

_BAR_WIDTH, _MAX_SHOWN = 40, 16
_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


@dataclass(frozen=True)
class PlanSummary:
    """How a sweep would be run. It prints as the picture that `packtune plan` shows.

    `limited_by` is 'GPU', 'CPU', 'memory' or 'trials'. docs/reference/commands.md has the rest.
    """

    configs: int
    runs: int
    reruns: int
    trials: int
    concurrent_trials: int
    limited_by: str
    estimated_seconds: float | None
    estimate: str
    simulated: bool
    trial_kinds: list[dict[str, Any]]
    widened_to: float | None
    skipped: list[dict[str, Any]]
    groups: list[dict[str, list[str]]]
    side_effects: list[str]
    hint: str | None
    preset_hint: str | None
    warnings: list[str]
    _picture: str = field(default="", repr=False)

    def as_dict(self) -> dict[str, Any]:
        """What `packtune plan --json` prints."""
        return {name: value for name, value in asdict(self).items() if name != "_picture"}

    def __str__(self) -> str:
        return self._picture

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """How IPython and notebooks show it."""
        printer.text(self._picture)


def plan_sweep(
    spec: SpecSource,
    overrides: Iterable[str],
    ray_options: RayOptions,
    descriptions: Sequence[str] = (),
    **facts: int | str | None,
) -> PlanSummary:
    """Plan on the nodes that are described or, with none, on the Ray that `ray_options` selects.

    Each of `descriptions` is one kind of node. The `facts`, such as `gpus`, describe another.
    """
    if given := [f"{key}={value}" for key, value in facts.items() if value is not None]:
        cpus = ray_options.cpus or this_machine().cpus
        descriptions = [",".join([f"cpus={cpus}", *given]), *descriptions]
    if descriptions and (ray_options.simulate_gpus or ray_options.address):
        raise BadInput("describe a cluster, or pass --simulate-gpus or --address; not both")
    described, prepared = describe_nodes(list(descriptions)), prepare(spec, overrides)
    if not described and ray_options.cpus:
        described = [granted_machine(ray_options.cpus, ray_options.simulate_gpus)]
    with contextlib.ExitStack() as lifetime:
        nodes = described or Cluster(ray_options, prepared.spec, lifetime).nodes()
        return summarise_plan(prepared, *prepared.plan(nodes))


def summarise_plan(prepared: PreparedSweep, planner: Planner, plan: Plan) -> PlanSummary:
    kinds, reasons = _kinds(planner, plan), Counter(refusal.reason for _, refusal in plan.skipped)
    seconds, estimate = estimate_wall_clock(prepared, planner, plan)
    summary = PlanSummary(
        configs=len(prepared.configs),
        runs=len(prepared.configs) * prepared.spec.runs_of_a_config,
        reruns=sum(len(trial.runs) for trial in plan.trials) * prepared.spec.checks.reruns,
        trials=len(plan.trials),
        concurrent_trials=len(plan.placements),
        limited_by=plan.limited_by,
        estimated_seconds=seconds and round(seconds, 1),
        estimate=estimate,
        simulated=any(node.simulated for node in planner.nodes),
        trial_kinds=[
            {
                "trials": count,
                "engine": _engine(trial),
                "runs_each": len(trial.runs),
                "bundles": [bundle.for_ray() for bundle in trial.bundles],
            }
            for trial, count in kinds
        ],
        widened_to=plan.widened_to / ONE if plan.widened_to else None,
        skipped=[{"runs": count, "reason": reason} for reason, count in reasons.items()],
        groups=_groups(prepared),
        side_effects=_side_effects(prepared),
        hint=advice.hint(planner, plan),
        preset_hint=preset_hint(prepared),
        warnings=prepared.warnings + packing_warnings(prepared, planner, plan),
    )
    lines = [*_counts(prepared.spec, summary), *_reservations(kinds), *_occupancy(planner, plan)]
    if notes := list(_notes(prepared, planner, kinds, summary)):
        lines += ["", *notes]
    lines += ["", estimate]
    return replace(summary, _picture=printable("\n".join(lines), keep="\n"))


def _side_effects(prepared: PreparedSweep) -> list[str]:
    configs = (each for c in prepared.configs if not c.refusals for each in c.on_each_env)
    values = (c.as_dict() | {"engine": c.engine.name, "env": c.env.reference} for c in configs)
    return side_effects(prepared.spec, values)


def _groups(prepared: PreparedSweep) -> list[dict[str, list[str]]]:
    """Each way in which configs group an env's agents: the agents' names, by their group."""
    configs = (each for c in prepared.configs if not c.refusals for each in c.on_each_env)
    found = (
        named_members(each.params.members(each.env.facts), each.env.facts)
        for each in configs
        if each.env.facts.agents and isinstance(each.params, AgentParams)
    )
    return list({repr(each): each for each in found}.values())


def _engine(trial: Trial) -> str:
    return trial.first_run.config.engine.name


def _kinds(planner: Planner, plan: Plan) -> list[tuple[Trial, int]]:
    """Group equal trials, and give one of each with their count, at the share that it asked for."""
    alike: dict[Any, list[Trial]] = {}
    for trial in plan.trials:
        kind = _engine(trial), trial.share, trial.bundles, len(trial.runs)
        alike.setdefault(kind, []).append(trial)
    return [(planner.trial(each[-1].runs, each[-1].share), len(each)) for each in alike.values()]


def _counts(spec: Spec, summary: PlanSummary) -> Iterator[str]:
    reruns = f", then {plural(summary.reruns, 'rerun')}" if summary.reruns else ""
    envs = f" x {len(spec.envs)} envs" if spec.envs[1:] else ""
    seeds = plural(len(spec.common_seeds), "seed")
    yield (
        f"{spec.name}: {plural(summary.configs, 'config')} x {seeds}{envs} = "
        f"{plural(summary.runs, 'run')} in {plural(summary.trials, 'trial')}{reruns}"
    )
    if spec.search.pools_results and spec.seeds[1:]:
        yield f"it gives the leading configs up to {len(spec.seeds)} seeds"
    if steps := getattr(spec.search, "steps", None):
        yield f"it draws configs until {steps:,} steps are spent"
    if spec.search.seconds:
        more = ", and draws further configs" if spec.search.is_open_ended else ""
        yield f"it goes a batch at a time{more} until {spec.search.seconds:g} seconds are spent"
    for groups in summary.groups[:_MAX_SHOWN]:
        policies = [n if own == [n] else f"{n} ({listed(own)})" for n, own in groups.items()]
        count = "1 policy" if len(groups) == 1 else f"{len(groups)} policies"
        yield f"a run trains {count}: {', '.join(policies[:_MAX_SHOWN])}" + (
            ", ..." if policies[_MAX_SHOWN:] else ""
        )
    if spec.self_play:
        ranking = ", and a tournament ranks the configs" if spec.ranks_by_tournament else ""
        yield f"runs play themselves, and are scored against {spec.self_play.opponent}{ranking}"
    limit = "the number of trials" if summary.limited_by == "trials" else summary.limited_by
    yield f"{plural(summary.concurrent_trials, 'trial')} at once, limited by {limit}"


def _reservations(kinds: list[tuple[Trial, int]]) -> Iterator[str]:
    for trial, count in kinds[:_MAX_SHOWN]:
        yield f"\n{plural(count, f'{_engine(trial)} trial')} of {plural(len(trial.runs), 'run')}:"
        has_gpus = any(bundle.gpus for bundle in trial.bundles)
        for resource in ("GPU", "CPU", "memory") if has_gpus else ("CPU", "memory"):
            yield f"  {resource:<7}{itemise(trial.bundles, resource)}"
    if len(kinds) > _MAX_SHOWN:
        yield f"... and {len(kinds) - _MAX_SHOWN} more kinds"


def _notes(
    prepared: PreparedSweep, planner: Planner, kinds: list[tuple[Trial, int]], summary: PlanSummary
) -> Iterator[str]:
    for each in summary.skipped[:_MAX_SHOWN]:
        yield f"skipped: {plural(each['runs'], 'run')}: {each['reason']}"
    if any(trial.first_run.on_cpu for trial, _ in kinds):
        yield "num_gpus is auto: by estimate, the sweep ends sooner with runs on the CPUs"
    elif any(is_auto(trial.first_run, planner.nodes) for trial, _ in kinds):
        yield "num_gpus is auto: shares are estimates, which a long sweep replaces by measuring"
    if prepared.runs_at_once:
        method = prepared.spec.search.method
        yield f"{method} suggests a batch at a time; the trials above are those of one batch"
    if summary.widened_to:
        yield (
            f"smaller shares are reserved as {summary.widened_to:g}, so that Ray uses every card; "
            "each may still allocate only its own share"
        )
    yield from summary.side_effects
    for hint in filter(None, (summary.hint, summary.preset_hint)):
        yield f"hint: {hint}"
    for warning in summary.warnings:
        yield f"warning: {warning}"


def _occupancy(planner: Planner, plan: Plan) -> Iterator[str]:
    """Draw how the first trials fill each node: a bar for each GPU, a letter for each trial."""
    for node in planner.nodes[:_MAX_SHOWN]:
        placements = [
            (_LETTERS[index % len(_LETTERS)], placement)
            for index, trial in enumerate(plan.placements.values())
            for placement in trial
            if placement.node == node.name
        ]
        cpus = sum(placement.bundle.cpus for _, placement in placements) / ONE
        memory = format_size(sum(placement.bundle.memory for _, placement in placements))
        memory += f" of {format_size(node.memory)}" if node.memory else ""
        simulated = "; its GPUs are simulated" if node.simulated else ""
        yield f"\n{node.name[:16]}: {cpus:g} of {node.cpus:g} CPUs, {memory}{simulated}"
        for card in range(node.gpus):
            bar, used = "", 0
            for letter, placement in placements:
                if card in placement.cards:
                    used += min(placement.bundle.gpus, ONE)
                    bar = bar.ljust(round(used * _BAR_WIDTH / ONE), letter)
            yield f"  GPU {card:<2} [{bar.ljust(_BAR_WIDTH, '.')}] {used / ONE:g}"
    if len(planner.nodes) > _MAX_SHOWN:
        yield f"\n... and {len(planner.nodes) - _MAX_SHOWN} more nodes"
