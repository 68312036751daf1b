"""Checks that the spec and the user's code still fit the runs that a sweep folder holds."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from packtune.analysis.display import first_few
from packtune.errors import BadInput, short_repr
from packtune.hyperparameters.parameter import SCHEDULE_PREFIX, Role, with_prefix
from packtune.provenance.code_hashes import GENERATED, GONE, UserCode, hashes_of_setup
from packtune.provenance.program_hashes import hashes_of_objects, hashes_of_program
from packtune.search_spaces.reading.validation import load_spec
from packtune.search_spaces.schema.metrics import EVALUATION_PREFIX, METRICS_PREFIX
from packtune.search_spaces.schema.sections import Stop
from packtune.search_spaces.schema.spec import Spec
from packtune.store.files.layout import MANIFEST, record_name
from packtune.store.manifest import Manifest
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scores import PROGRESS_COLUMNS, Progress, meets_stop
from packtune.store.stored_secrets import without_secrets
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.search_clock import has_run_out
from packtune.sweeps.searches.registry import SEARCH_METHODS, read_search, search_for

_RUN_DEFINING_KEYS = (
    "env",
    "env_config",
    "wrappers",
    "algorithm",
    "preset",
    "engine",
    "script",
    "trainer",
    "rllib_config",
    "params",
    "schedules",
    "self_play",
    "rllib",
    "exclude",
    "seeds",
    "start_from",
    "search",
)
_BUDGETS = ("steps", "iterations", "seconds", "reward")
Versions = dict[str, list[str]]


def refuse_contradictions(
    manifest: Manifest, ledger: Ledger, prepared: PreparedSweep, is_rebuilt: bool = False
) -> None:
    """Raise BadInput where a spec would change or drop what the folder holds.

    Every stored run must still be asked for, and none may have gone past the new stop. Runs that
    never took a step hold nothing, so a spec that was wrong can be corrected in place. A manifest
    that `is_rebuilt` does not know the old spec, so only the runs are checked.
    """
    before, spec = map(_with_method_keys, (manifest.read_spec(), _as_stored(prepared.spec)))
    stored = [
        record for record in ledger.records.values() if record.iterations and not record.rerun
    ]
    old, new = before.written(), spec.written()
    old_stop = Stop(window=spec.stop.window) if is_rebuilt else before.stop
    differences = [*_stop_conflicts(old_stop, spec.stop, ledger), *_search_changes(before, spec)]
    differences += _metric_changes(before, spec, ledger)
    is_spent = has_run_out(spec, manifest.launches)
    for key in ("seeds", "stop") if is_spent else ():
        for difference in _differences(key, old[key], new[key]):
            differences.append(f"{difference}; its search.seconds are spent, so raise those too")
    if ledger.extensions and not spec.stop.steps:
        for difference in _differences("stop", old["stop"], new["stop"]):
            differences.append(f"{difference}; once configs are extended, give the budget in steps")
    asked = {config.config_id for config in search_for(prepared, ledger).configs}
    seeds = {*spec.seeds, *spec.held_out_seeds}
    if orphans := [r for r in stored if r.config_id not in asked or r.seed not in seeds]:
        names = first_few([record_name(record.key) for record in orphans], 3)
        differences.append(
            f"it does not ask for {len(orphans)} of {len(stored)} stored runs: {names}"
        )
        if is_rebuilt:
            differences.append(f"{MANIFEST} is lost, and only the sweep's own spec can rebuild it")
        elif old == new:
            differences.append("if those were copied from another sweep, move them out")
        for key in _RUN_DEFINING_KEYS:
            differences += _differences(key, old.get(key), new.get(key))
        differences += _changed_declarations(before, spec)
        differences += _differences(
            "checks.confirm_seeds", *(s.checks.confirm_seeds for s in (before, spec))
        )
        if spec.start_from and spec.start_from == before.start_from:
            differences.append("the weights of start_from are part of a config's id")
        searched_in_one = set(before.searched) ^ set(spec.searched)
        if Role.RESERVATION in {spec.params_class.role(name) for name in searched_in_one}:
            differences.append("a searched share is part of a config's id, and a fixed one is not")
        record = ledger.folder.record(orphans[0].key)
        for name in ("schedule_steps", *(["epsilon_steps"] if spec.preset else [])):
            horizon = record and record.params.get(name)
            if horizon and old["stop"]["steps"] != new["stop"]["steps"]:
                differences.append(
                    f"a schedule's length is part of a run's id, and follows stop.steps; to extend "
                    f"these runs, set {name}: {horizon} under params"
                )
        for name, schedule in with_prefix(record.params if record else {}, SCHEDULE_PREFIX).items():
            if old["stop"]["steps"] != new["stop"]["steps"]:
                differences.append(
                    f"a schedule's length is part of a run's id, and follows stop.steps; to extend "
                    f"these runs, add steps: {schedule['steps']} to the schedule of {name}"
                )
    if differences:
        listed = "".join(f"\n  {line}" for line in dict.fromkeys(differences))
        raise BadInput(
            f"the spec contradicts the sweep in {ledger.folder.location}:{listed}\n"
            "A sweep can only gain seeds, values, samples or budget. Choose another --out."
        )


def _as_stored(spec: Spec) -> Spec:
    """The spec with its typed secrets masked, so that it can be compared with the stored one."""
    masked, originals = without_secrets(spec.written())
    if not originals:
        return spec
    return load_spec(masked, declarations=spec.declarations).under_defaults(spec.defaults)


def _changed_declarations(before: Spec, spec: Spec) -> Iterator[str]:
    """Describe the edits to a user's algorithm that give its configs other ids."""
    for name in before.own_algorithms.keys() & spec.own_algorithms.keys():
        old, new = (dict(each.class_of(name).defaults()) for each in (before, spec))
        for parameter in old | new:
            path = f"{name} has changed its default of {parameter}"
            yield from _differences(path, old.get(parameter), new.get(parameter))


def _with_method_keys(spec: Spec) -> Spec:
    """The spec with its search method's keys filled in, and those of other methods left out."""
    return replace(spec, search=read_search(spec.search)[0] or spec.search)


def _search_changes(before: Spec, spec: Spec) -> Iterator[str]:
    """Describe the forbidden changes to an adaptive search.

    Its earlier choices rest on its space and settings, so only its budgets may change.
    """
    methods = (SEARCH_METHODS.get(each.search.method) for each in (before, spec))
    if not any(method and method.is_adaptive for method in methods):
        return
    old, new = before.search.model_dump(), spec.search.model_dump()
    for budget in old.keys() & new.keys() & {"samples", "steps"}:
        if not old[budget] or (new[budget] or math.inf) > old[budget]:
            old[budget] = new[budget]
    old["seconds"] = new["seconds"]
    old["objective"], new["objective"] = (
        each.objectives if each.second_objective else each.objective for each in (before, spec)
    )
    yield from _differences("search", old, new)
    spaces = ({n: each.params[n].written() for n in each.searched} for each in (before, spec))
    yield from _differences("params", *spaces)
    yield from _differences("score_ranges", before.score_ranges, spec.score_ranges)
    if spec.needs_evaluation and before.evaluation and spec.evaluation:
        settings = before.evaluation.model_dump(), spec.evaluation.model_dump()
        yield from _differences("final_evaluation", *settings)
    for key in SEARCH_METHODS[spec.search.method].fixed_keys:
        for difference in _differences(key, before.written()[key], spec.written()[key]):
            yield f"{difference}; it is fixed under {spec.search.method}, but see `packtune extend`"


def _metric_changes(before: Spec, spec: Spec, ledger: Ledger) -> Iterator[str]:
    """Describe the forbidden changes to metrics: they may come and go, but not be redefined."""
    old = {each.name: each for each in before.all_metrics}
    for new in spec.all_metrics:
        if old.get(new.name, new) != new:
            yield from _differences(new.column, old[new.name].written(), new.written())
    for name in sorted(ledger.unrecorded_objectives):
        instead = name.replace(METRICS_PREFIX, EVALUATION_PREFIX, 1)
        yield f"its runs trained without {name}; {instead} can be measured now"


def _stop_conflicts(old: Stop, new: Stop, ledger: Ledger) -> Iterator[str]:
    """Describe the changes to `stop` that contradict the stored runs.

    A stop may tighten as long as no stored run has trained past the point where it would end.
    """
    yield from _differences("stop.window", old.window, new.window)
    changes = {name: (getattr(old, name), getattr(new, name)) for name in _BUDGETS}
    tighter = {n: (a, b) for n, (a, b) in changes.items() if b is not None and (a is None or b < a)}
    if not tighter:
        return
    for record in filter(None, map(ledger.folder.record, ledger.records)):
        earlier = zip(*(record.history.get(n, [])[:-1] for n in PROGRESS_COLUMNS), strict=True)
        has_own_stop = record.rerun or record.extended_to
        if not has_own_stop and any(meets_stop(new, Progress(*row)) for row in earlier):
            for name, change in tighter.items():
                yield from _differences(f"stop.{name}", *change)
            yield f"run {record.run_id} is past that, at {record.steps:,} steps"
            return


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and "." not in path:
        for key in old | new:
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new:
        was, now = ("not set" if value is None else short_repr(value, 100) for value in (old, new))
        yield f"{path}: was {was}, now {now}"


def driver_code(prepared: PreparedSweep) -> dict[str, str]:
    """The hashes of the user's code that reaches the workers by value, and not as a file."""
    spec = prepared.spec
    hashes = hashes_of_setup(spec.setup, spec.folder) if spec.setup else {}
    for each in prepared.configs[0].on_each_env:
        hashes |= hashes_of_program(each.env.registered)
    return hashes | hashes_of_objects(spec.objects)


def accepted_code(code: UserCode, ledger: Ledger, before: Versions, accept: bool) -> Versions:
    """The versions of each file that the sweep may mix from now on, the current one last.

    `before` is that of the last launch. Raises BadInput for a further change, unless `accept`.
    Mending the env of failed runs needs no acceptance, where all those runs are retried.
    """
    stored = [record for record in ledger.records.values() if record.has_result]
    staying = [r for r in stored if not (r.status == "failed" and r.key in ledger.to_retry)]
    changed = [
        name
        for name, versions in _mixed(code, staying).items()
        if not (set(versions) <= set(before.get(name, ())) and versions[-1] == before[name][-1])
    ]
    if changed and not accept:
        raise BadInput(
            *(
                f"{name} has changed since runs in {ledger.folder.location} used it"
                for name in changed
            ),
            "Runs of different code would be ranked together. Undo the change, choose another "
            "--out, or pass --accept-code-change (accept_code_change=True).",
        )
    return _mixed(code, stored)


def _mixed(code: UserCode, records: Iterable[RunRecord]) -> Versions:
    """The files that have several versions among these runs and the code as it is now."""
    seen: dict[str, set[str]] = {}
    for record in records:
        for name, versions in record.code.items():
            if not GENERATED.fullmatch(name):  # A stored record may list one.
                seen.setdefault(name, set()).update(versions)
    now = dict.fromkeys(seen, GONE) | code.current(seen)
    found = {name: [*sorted(seen[name] - {now[name]}), now[name]] for name in sorted(seen)}
    return {name: versions for name, versions in found.items() if len(versions) > 1}
