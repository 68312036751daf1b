"""Plays a search with made-up learning curves in place of trials."""

import math
import random

import numpy as np

from packtune.analysis.sweep import load
from packtune.search_spaces.expansion import uniform
from packtune.store.folder import Folder
from packtune.sweeps.preparation.preparing import prepare
from packtune.sweeps.resume.ledger import Ledger
from packtune.sweeps.stages import Stages
from tests.helpers import scripted_record, tiny, write_manifest

SPACE = {"lr": {"loguniform": [1e-6, 1]}, "gamma": {"one_minus_loguniform": [0.5, 0.9999]}}
ROWS = 8


def searching(params=SPACE, **search):
    """The preset is the defaults: lr 5e-5 and gamma 0.99."""
    keys = {
        key: search.pop(key) for key in ("seeds", "checks", "exclude", "packing") if key in search
    }
    return tiny(params, stop={"steps": 1000 * ROWS}, search=search or {"samples": 16}, **keys)


def noise(run):
    return 2 * uniform(run.run_id) - 1


def near(lr, spread=0.2):
    """A landscape that is highest, at 10, for this learning rate."""
    return lambda run: 10 - abs(math.log10(run.params.lr / lr)) + spread * noise(run)


def rising(value):
    return [value * row / ROWS for row in range(1, ROWS + 1)]


def finish(job, quality, folder, ledger):
    """Store what a job's trial would. `quality` gives a final score, a curve or a status."""
    curve = quality(job.run)
    curve = rising(curve) if isinstance(curve, int | float) else curve
    missed = []
    if job.cutoffs and not isinstance(curve, str):
        steps = 1000 * np.arange(len(curve) + 1)
        missed = job.cutoffs.missed_at(steps[:-1], steps[1:], np.array(curve, float))
    rows = next((row for row, at in enumerate(missed, 1) if at), None)
    record = scripted_record(job.run, curve[:rows])
    if rows:
        record.status, record.pruned_at = "pruned", int(missed[rows - 1])
    folder.write_record(record)
    ledger.refresh(job.run)


def begin(spec, out, clock=None):
    prepared, folder = prepare(spec, may_have_folder=out.exists()), Folder(out)
    write_manifest(out, prepared)
    ledger = Ledger(folder, prepared.spec)
    stages = Stages(prepared, ledger, clock and clock(prepared.spec, ledger))
    manifest = folder.require_manifest()
    manifest.first_guess = stages.first_guess and stages.first_guess._asdict()
    folder.write_manifest(manifest)
    return stages, folder, ledger


def play(spec, out, quality=near(1e-3), order=None, jobs_before_crash=math.inf):  # noqa: B008
    """Answer the jobs one at a time: in turn, or shuffled by `order`. -> the sweep and the jobs."""
    (stages, folder, ledger), waiting, done = begin(spec, out), [], []
    shuffle = random.Random(order)
    while len(done) < jobs_before_crash:
        while jobs := stages.next_jobs({job.run.key for job in waiting}):
            waiting += jobs
        if not waiting:
            break
        done.append(waiting.pop(0 if order is None else shuffle.randrange(len(waiting))))
        finish(done[-1], quality, folder, ledger)
    manifest = folder.require_manifest()
    manifest.planned_runs, manifest.runs = len(stages.runs), ledger.fingerprints()
    folder.write_manifest(manifest)
    return load(out), done
