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
from packtune.search_spaces.configs import Run
from packtune.search_spaces.document import Document
from packtune.sweeps.agenda import Agenda
from packtune.sweeps.checkpoints import checkpoint_name
from packtune.sweeps.cluster import Where
from packtune.sweeps.driver import open_session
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
    if not where.simulate_gpus and not where.address:
        where = dataclasses.replace(where, simulate_gpus=manifest.launches[-1]["simulated_gpus"])
    with open_session(prepared, folder, where) as session:
        known = {run.run_id: run for run in session.launch.prepared.runs}
        if unknown := [run_id for run_id in run_ids if run_id not in known]:
            raise BadInput(*(f"no run '{run_id}'; {nearest(run_id, known)}" for run_id in unknown))
        runs, number = [known[run_id] for run_id in run_ids or known], spec.checks.reruns + 1
        ledger = session.launch.ledger
        for run in runs:
            key = Run(run.config, run.seed, number).key
            ledger.records.pop(key, None)
            folder.storage.delete(checkpoint_name(key))
            folder.storage.delete(f"runs/{key}.json")
        agenda = Agenda(spec, runs, ledger, retry_failed=True)
        session.train(lambda: agenda.reruns([number]))
    sweep = load(location)
    chosen = sweep.runs[sweep.runs["run_id"].isin([run.run_id for run in runs])]
    return judge_reruns(spec.algorithm, chosen, sweep.history, [number])
