"""Whether a spec only adds to what a folder holds."""

from collections.abc import Iterator
from typing import Any

from packtune.analysis.folder import Manifest
from packtune.errors import BadInput, brief
from packtune.search_spaces.configs import Run
from packtune.search_spaces.parameters import is_scheduled
from packtune.search_spaces.spec import Spec
from packtune.sweeps.ledger import Ledger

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


def refuse_contradictions(manifest: Manifest, ledger: Ledger, spec: Spec, runs: list[Run]) -> None:
    """Every stored run must still be asked for, and none may have gone past the new stop.

    Runs that never took a step hold nothing, so a spec that was wrong can be corrected in place.
    """
    stored = [
        record for record in ledger.records.values() if record.iterations and not record.rerun
    ]
    if not stored:
        return
    old, new = manifest.read_spec().written(), spec.written()
    differences = list(_tighter_stop(old["stop"], new["stop"]))
    asked = {run.run_id for run in runs}
    if orphans := [record for record in stored if record.run_id not in asked]:
        differences.append(f"it no longer asks for {len(orphans)} of {len(stored)} stored runs")
        for key in _DECIDING:
            differences += _differences(key, old[key], new[key])
        horizon = orphans[0].params.get("schedule_steps")
        if is_scheduled(orphans[0].params) and old["stop"]["steps"] != new["stop"]["steps"]:
            differences.append(
                f"a schedule's horizon is part of a run, and follows stop.steps; to extend these "
                f"runs, set schedule_steps: {horizon} under params"
            )
    if differences:
        listed = "".join(f"\n  {line}" for line in differences)
        raise BadInput(
            f"the spec contradicts the sweep in {ledger.folder.location}:{listed}\n"
            "A sweep can only gain seeds, values, samples or budget. Choose another --out."
        )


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
