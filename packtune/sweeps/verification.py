"""Trains stored runs again, and compares."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from packtune.analysis.folder import Folder
from packtune.analysis.reruns import judge_reruns
from packtune.analysis.storage import Location
from packtune.analysis.sweep import load
from packtune.analysis.verdicts import Verdict
from packtune.errors import BadInput, nearest
from packtune.search_spaces.configs import run_key
from packtune.search_spaces.document import Document
from packtune.sweeps.agenda import Agenda
from packtune.sweeps.cluster import Where
from packtune.sweeps.driver import open_driver
from packtune.sweeps.jobs import once
from packtune.sweeps.preparation import prepare_spec


def verify_sweep(
    location: Location, where: Where, run_ids: Sequence[str] = (), code: Path | None = None
) -> Verdict:
    """The new reruns are stored under the first number that `checks.reruns` does not use.

    `code` is the folder of the spec's env and setup files, where they have moved.
    """
    folder = Folder(location)
    manifest = folder.require_manifest()
    spec = dataclasses.replace(manifest.read_spec(), folder=code or Path(manifest.spec_folder))
    prepared = prepare_spec(spec, Document(f"{folder.location}/sweep.json", spec.folder))
    if not where.simulate_gpus and manifest.launches:
        where = dataclasses.replace(where, simulate_gpus=manifest.launches[-1]["simulated_gpus"])
    with open_driver(prepared, folder, where, retry_failed=False) as driver:
        agenda, number = (
            Agenda(driver.launch.prepared, driver.launch.ledger),
            spec.checks.reruns + 1,
        )
        known = {run.run_id: run for run in agenda.stored_runs}
        if unknown := [run_id for run_id in run_ids if run_id not in known]:
            raise BadInput(*(f"no run '{run_id}'; {nearest(run_id, known)}" for run_id in unknown))
        chosen = list(dict.fromkeys(run_ids or known))
        for run_id in chosen:
            driver.launch.ledger.forget(run_key(run_id, number))
        driver.train(once(agenda.reruns([known[run_id] for run_id in chosen], [number])))
    sweep = load(location)
    runs = sweep.runs[sweep.runs["run_id"].isin(chosen)]
    return judge_reruns(spec.algorithm, runs, sweep.history, [number])
