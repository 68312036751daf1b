"""Runs packtune's own `method: auto` on a surrogate, with made-up records in place of trials."""

import tempfile
from dataclasses import replace

import numpy as np
import pandas as pd
from surrogate import POINTS, Surrogate

from packtune.analysis.model.beliefs import predictions
from packtune.search_spaces.schema.metrics import EVALUATION_SCORE
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.searches.auto.method import AutoKeys, AutoSearch
from packtune.worker.jobs import Job

# Ranking takes a fit, so after this many runs it waits for the end of a round.
_RANKED_AFTER_EACH = 36


def _train(job: Job, surrogate: Surrogate, ledger: Ledger, random: np.random.Generator) -> float:
    """Store a job's record as its trial would. Returns what it has cost."""
    run = surrogate.train(job.run.config.as_dict(), random)
    steps = np.arange(POINTS + 1) * job.stop.steps // POINTS
    missed = job.cutoffs.missed_at(steps[:-1], steps[1:], run.curve) if job.cutoffs else []
    rows = next((row for row, at in enumerate(missed, 1) if at), POINTS)
    scores = [None if np.isnan(each) else float(each) for each in run.curve[:rows]]
    history = {"steps": steps[1 : rows + 1].tolist(), "score": scores, "fingerprint": [""] * rows}
    history |= {name: list(range(rows)) for name in ("seconds", "episodes")}
    facts = {"history": history, "iterations": rows, "steps": int(steps[rows]), "fingerprint": ""}
    if rows < POINTS:
        ledger.settle(job.run, status="pruned", pruned_at=facts["steps"], **facts)
    else:
        entry = {"steps": job.stop.steps, "fingerprint": "", "settings": job.evaluation.settings_id}
        evaluations = [entry | {"values": {EVALUATION_SCORE: float(run.value)}}]
        ledger.settle(job.run, status="finished", evaluations=evaluations, **facts)
    return run.cost * rows / POINTS


def auto(surrogate: Surrogate, seed: int, **keys):
    """Yields, after each run, its cost and the config that a report would rank first."""
    task, random, done = surrogate.task, np.random.default_rng(seed), []
    search = AutoKeys(method="auto", seed=seed, samples=10_000, **keys)
    spec = replace(task.prepared.spec, search=search, seeds=[1, 2, 3, 4, 5])
    prepared = replace(task.prepared, spec=spec, space=replace(task.prepared.space, spec=spec))
    with tempfile.TemporaryDirectory() as scratch:
        manifest = Manifest(spec.written(), scratch, 0, prepared.routing)
        (folder := Folder(scratch)).write_manifest(manifest)
        ledger, rounds = Ledger(folder, spec, manifest=manifest), []
        method = AutoSearch(prepared, ledger)
        spec = replace(spec, first_guess=method.first_guess)
        while True:
            while jobs := method.jobs({job.run.key for each in rounds for job in each}):
                rounds.append(jobs)
            if not rounds[0]:
                rounds.pop(0)
            job = rounds[0].pop(0)
            cost = _train(job, surrogate, ledger, random)
            done.append(job.run)
            if len(done) > _RANKED_AFTER_EACH and rounds[0]:
                yield cost, None
                continue
            samples = {run.config.config_id: run.config.as_dict() for run in done}
            values = {
                name: [samples[run.config.config_id][name] for run in done] for name in task.axes
            }
            believed = predictions(spec, pd.DataFrame(ledger.columns(done) | values))["belief"]
            yield cost, samples[believed.idxmax()]
