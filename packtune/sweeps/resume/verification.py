"""`packtune verify`: trains stored runs again, and checks that their results repeat."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from packtune.analysis.checks.completeness import judge_runs
from packtune.analysis.checks.reruns import judge_reruns
from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.results.loading import load_results
from packtune.cluster.connection import RayOptions
from packtune.errors import BadInput, suggestion
from packtune.search_spaces.configs import run_key
from packtune.search_spaces.reading.document import Document
from packtune.store.files.layout import MANIFEST
from packtune.store.files.storage import Location
from packtune.store.folder import Folder
from packtune.sweeps.driver import as_last_launched, open_driver
from packtune.sweeps.launch import Frontend
from packtune.sweeps.preparation.preparing import prepare_spec
from packtune.sweeps.preparation.starting_policy import keep_starting_policy, read_starting_policy
from packtune.sweeps.resume.consent import stored_spec
from packtune.sweeps.stages import Stages
from packtune.worker.jobs import once


def verify_sweep(
    location: Location,
    ray_options: RayOptions,
    frontend: Frontend,
    run_ids: Sequence[str] = (),
    code: Path | None = None,
    trust: bool = False,
) -> Verdict:
    """Rerun a sweep's finished runs, or those named, and judge whether they repeat.

    The new reruns are stored under the first number that `checks.reruns` does not use.

    `code` is the folder of the spec's env and setup files, where they have moved.
    """
    folder = Folder(location)
    sweep = load_results(folder.location)
    manifest = sweep.manifest
    if manifest.complete and not sweep.complete:
        # It has lost a run, which a passing verdict would hide.
        raise BadInput(f"{folder.location}: {judge_runs(sweep).detail}")
    spec = stored_spec(folder, trust, code).spec.under_defaults(manifest.defaults)
    document = Document(f"{folder.location}/{MANIFEST}", spec.folder)
    start = read_starting_policy(spec, document, folder, prefers_copy=True)
    prepared = prepare_spec(spec, document, routing=manifest.routing, start=start)
    options = as_last_launched(ray_options, manifest)
    with open_driver(prepared, folder, options, frontend, trust=trust) as driver:
        ledger, manifest = driver.launch.ledger, folder.require_manifest()
        if not manifest.sweep_id:
            # The reruns will be in the current format, so the manifest must say so.
            folder.write_manifest(dataclasses.replace(manifest, runs=ledger.fingerprints()))
        keep_starting_policy(start, folder)
        stages = Stages(driver.launch.prepared, ledger)
        number = spec.checks.reruns + 1
        known = {run.run_id: run for run in stages.stored_runs}
        if unknown := [run_id for run_id in run_ids if run_id not in known]:
            raise BadInput(
                *(f"no run '{run_id}'; {suggestion(run_id, known)}" for run_id in unknown)
            )
        chosen = list(dict.fromkeys(run_ids or known))
        for run_id in chosen:
            ledger.forget(run_key(run_id, number))
        driver.train(once(stages.reruns([known[run_id] for run_id in chosen], [number])))
    sweep = load_results(location)
    return judge_reruns(sweep.runs, sweep.history, [number], set(chosen))
