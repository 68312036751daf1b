"""Sweep folders of a real search on made-up results, with no training."""

import numpy as np

import packtune
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.stages import Stages
from tests.helpers import scripted_record

STEPS = np.arange(5) * 1000


def searched(out, spec, result):
    """A sweep of 4,000 steps a run, each of which rises evenly to `result(run)`, or is pruned."""
    prepared, folder = prepare(spec | {"stop": {"steps": 4000}}), Folder(out)
    manifest = Manifest(prepared.spec.written(), str(out), 0, prepared.routing)
    manifest.defaults = prepared.spec.defaults
    folder.write_manifest(manifest)
    ledger = Ledger(folder, prepared.spec, manifest=manifest)
    stages = Stages(prepared, ledger)
    manifest.first_guess = stages.first_guess and stages.first_guess._asdict()
    folder.write_manifest(manifest)
    while jobs := stages.next_jobs(set()):
        for job in jobs:
            folder.write_record(_record(job, result(job.run)))
            ledger.refresh(job.run)
    manifest.complete, manifest.planned_runs = True, len(stages.runs)
    manifest.runs = ledger.fingerprints()
    folder.write_manifest(manifest)
    return packtune.load(out)


def _record(job, result) -> RunRecord:
    scores = STEPS[1:] / STEPS[-1] * result
    missed = job.cutoffs.missed_at(STEPS[:-1], STEPS[1:], scores) if job.cutoffs else []
    rows = next((row for row, at in enumerate(missed, 1) if at), len(scores))
    record = scripted_record(job.run, scores[:rows].tolist())
    if rows < len(scores):
        record.status, record.pruned_at = "pruned", record.steps
    elif job.evaluation:
        entry = {"steps": record.steps, "fingerprint": record.fingerprint}
        values = {"settings": job.evaluation.settings_id, "values": {EVALUATION_SCORE: result}}
        record.evaluations = [entry | values]
    return record
