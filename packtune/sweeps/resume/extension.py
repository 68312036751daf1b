"""`packtune extend`: trains only the best configs of a stored sweep further."""

from pathlib import Path
from typing import Any

import pandas as pd

from packtune.analysis.checks.completeness import judge_runs
from packtune.analysis.results.loading import Results, load_results
from packtune.cluster.connection import RayOptions
from packtune.errors import BadInput
from packtune.hyperparameters.groups.learning_rate import LearningRateParams
from packtune.hyperparameters.parameter import SCHEDULE_PREFIX
from packtune.hyperparameters.schedules import at_step
from packtune.search_spaces.reading.document import SpecSource
from packtune.search_spaces.reading.validation import SpecReader
from packtune.store.files.storage import Location
from packtune.store.folder import Folder
from packtune.sweeps.driver import as_last_launched, run_sweep
from packtune.sweeps.launch import Frontend
from packtune.sweeps.resume.consent import stored_spec


def extend_sweep(
    location: Location,
    top: int,
    steps: float,
    ray_options: RayOptions,
    frontend: Frontend,
    code: Path | None = None,
    accept_code_change: bool = False,
    spec: SpecSource | None = None,
    trust: bool = False,
) -> None:
    """Train the `top` best configs until they have `steps` in all. The same call resumes that.

    `code` is the folder of the spec's env and setup files, where they have moved. `spec` is the
    sweep's own, where that holds objects which the folder cannot.
    """
    if top < 1 or not 1 <= steps < 1e18 or steps % 1:
        raise BadInput("--top and --steps must be whole numbers, from 1")
    sweep = load_results(location)
    manifest, objects = sweep.manifest, None if spec is None else SpecReader(spec).spec.objects
    reader = stored_spec(Folder(location), trust, code, objects)
    latest = manifest.extensions[-1] if manifest.extensions else {}
    is_repeated = (latest.get("top"), latest.get("steps")) == (top, steps)
    if is_repeated and sweep.complete:
        is_repeated = set(latest["configs"]) == set(_extendable(sweep)["config_id"][:top])
    extension = latest if is_repeated else _chosen(sweep, top, int(steps))
    options = as_last_launched(ray_options, manifest)
    run_sweep(reader, location, options, frontend, False, accept_code_change, extension, trust)


def _extendable(sweep: Results) -> pd.DataFrame:
    configs, sound = sweep.configs, sweep.runs["config_id"][sweep.runs["status"] == "finished"]
    return configs[(configs["status"] == "finished") & configs["config_id"].isin(sound)]


def _has_run_down(params: LearningRateParams, done: int, steps: int) -> bool:
    """Whether a schedule holds the learning rate at 0 from the step `done` until `steps`."""
    later = range(done, steps, max((steps - done) // 100, 1))
    return params.has_run_down(done) or not any(at_step(params, step).lr for step in later)


def _chosen(sweep: Results, top: int, steps: int) -> dict[str, Any]:
    """A new entry for the manifest's `extensions`. Raises BadInput if it cannot be trained."""
    if not sweep.complete:
        raise BadInput(f"{sweep.location} has no final ranking yet: {judge_runs(sweep).detail}")
    configs = _extendable(sweep)[:top]
    if len(configs) < top:
        raise BadInput(f"--top {top}: only {len(configs)} of the sweep's configs have finished")
    runs = sweep.runs[sweep.runs["config_id"].isin(configs["config_id"])]
    budgets = runs["extended_to"].fillna(sweep.spec.stop.steps or runs["steps"].max())
    if (budgets > steps).any() or (budgets == steps).all():
        raise BadInput(
            f"--steps {steps:,} counts from the start of a run, and these have had "
            f"{budgets.max():,.0f}"
        )
    for config_id, algorithm in zip(configs["config_id"], configs["algorithm"], strict=True):
        for settings in sweep.frames.settings[config_id].values():
            values = {n: v for n, v in settings.items() if v or not n.startswith(SCHEDULE_PREFIX)}
            params, done = sweep.spec.class_of(algorithm)(values), int(budgets.min())
            if isinstance(params, LearningRateParams) and _has_run_down(params, done, steps):
                raise BadInput(
                    f"config {config_id}'s learning rate has reached 0 on its schedule, so it "
                    "would learn no more. Export it, and name that as start_from in a new sweep."
                )
    return {"top": top, "steps": steps, "configs": list(configs["config_id"])}
