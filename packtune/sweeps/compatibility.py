"""Whether a spec only adds to what a folder holds."""

from collections.abc import Iterator
from typing import Any

from packtune.analysis.folder import Manifest
from packtune.errors import BadInput, brief
from packtune.search_spaces.spec import Spec
from packtune.sweeps.ledger import Ledger
from packtune.sweeps.preparation import Prepared
from packtune.sweeps.searches import search_for

_DECIDING = (
    "env",
    "env_config",
    "algorithm",
    "engine",
    "params",
    "rllib",
    "exclude",
    "seeds",
    "search",
)
_BUDGETS = ("steps", "iterations", "seconds", "reward")


def refuse_contradictions(manifest: Manifest, ledger: Ledger, prepared: Prepared) -> None:
    """Every stored run must still be asked for, and none may have gone past the new stop.

    Runs that never took a step hold nothing, so a spec that was wrong can be corrected in place.
    """
    before, spec = manifest.read_spec(), prepared.spec
    originals = (r for r in ledger.records.values() if r.iterations and not r.rerun)
    stored = [record for record in originals if record.seed in before.seeds]
    old, new = before.written(), spec.written()
    differences = [*_tighter_stop(old["stop"], new["stop"]), *_another_search(before, spec)]
    asked, seeds = (
        {config.config_id for config in search_for(prepared, ledger).configs},
        set(spec.seeds),
    )
    if orphans := [r for r in stored if r.config_id not in asked or r.seed not in seeds]:
        differences.append(f"it no longer asks for {len(orphans)} of {len(stored)} stored runs")
        for key in _DECIDING:
            differences += _differences(key, old[key], new[key])
        record = ledger.folder.record(orphans[0].key)
        horizon = record and record.params.get("schedule_steps")
        if horizon and old["stop"]["steps"] != new["stop"]["steps"]:
            differences.append(
                f"a schedule's horizon is part of a run, and follows stop.steps; to extend these "
                f"runs, set schedule_steps: {horizon} under params"
            )
    if differences:
        listed = "".join(f"\n  {line}" for line in dict.fromkeys(differences))
        raise BadInput(
            f"the spec contradicts the sweep in {ledger.folder.location}:{listed}\n"
            "A sweep can only gain seeds, values, samples or budget. Choose another --out."
        )


def _another_search(before: Spec, spec: Spec) -> Iterator[str]:
    """Optuna's stored suggestions rest on its space and settings, so only `samples` may grow."""
    if "optuna" not in (before.search.method, spec.search.method):
        return
    old, new = before.search.model_dump(), spec.search.model_dump()
    if (new["samples"] or 0) > (old["samples"] or 0):
        old["samples"] = new["samples"]
    old["objective"], new["objective"] = before.objective, spec.objective
    yield from _differences("search", old, new)
    spaces = ({n: each.params[n].written() for n in each.searched} for each in (before, spec))
    yield from _differences("params", *spaces)


def _tighter_stop(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    if old["window"] != new["window"]:
        yield from _differences("stop.window", old["window"], new["window"])
    for name in _BUDGETS:
        if new[name] is not None and (old[name] is None or new[name] < old[name]):
            yield from _differences(f"stop.{name}", old[name], new[name])


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict) and "." not in path:
        for key in old | new:
            yield from _differences(f"{path}.{key}", old.get(key), new.get(key))
    elif old != new:
        was, now = ("not set" if value is None else brief(value, 100) for value in (old, new))
        yield f"{path}: was {was}, now {now}"
