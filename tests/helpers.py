"""Tiny specs, and ways to train them."""

import subprocess
import sys
import sysconfig
import time
from pathlib import Path

from packtune.analysis.report import formats
from packtune.analysis.sweep import load
from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.values import GIB
from packtune.search_spaces.reading.validation import SpecReader
from packtune.store.folder import Folder
from packtune.store.manifest import Manifest, read_manifest
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.preparing import prepare, prepare_spec
from packtune.worker.jobs import EvaluationRequest, Job, TrialSpec

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples"
DATA = ROOT / "tests" / "data"
MODELS = ROOT / "tests" / "probe_models.py"
PACKTUNE = [sys.executable, "-m", "packtune"]
BY_SCORE = {"objective": "score"}
"""The `search` of a spec that varies its env, and so must name its objective."""
TINY = {
    "lr": 1e-3,
    "num_gpus": 0,
    "fcnet_hiddens": [16],
    "num_envs_per_env_runner": 4,
    "train_batch_size": 128,
    "minibatch_size": 64,
    "num_epochs": 2,
}


def probe(name):
    return f"{ROOT / 'tests' / 'probe_envs.py'}:{name}"


def written(name):
    return f"tests.written_envs:{name}"


def tiny(params=None, **keys):
    return {"env": "CartPole-v1", "stop": {"iterations": 3}, "params": TINY | (params or {})} | keys


def tiny_ppg(params=None, **keys):
    """A phase follows iterations 3, 6, 9 and so on."""
    phases = {
        "updates_per_batch": 2,
        "skips": 1,
        "n_pi": 2,
        "retune_epochs": 2,
        "aux_minibatch_size": 64,
    }
    spec = tiny(phases | (params or {}), algorithm="PPG", **keys)
    del spec["params"]["minibatch_size"]
    return spec


def tiny_replay(algorithm, params=None, **keys):
    """Learning starts in the second iteration, and the buffer wraps in the third."""
    small = {
        "num_gpus": 0,
        "fcnet_hiddens": [16],
        "num_envs_per_env_runner": 2,
        "train_batch_size": 32,
        "train_frequency": 3,
        "steps_per_iteration": 24,
        "replay_capacity": 60,
        "num_steps_sampled_before_learning_starts": 30,
    }
    env = "CartPole-v1" if algorithm == "DQN" else "Pendulum-v1"
    if algorithm == "DQN":
        small |= {"target_network_update_freq": 10, "epsilon_steps": 60}
    spec = {"env": env, "algorithm": algorithm, "stop": {"iterations": 4}}
    return spec | {"params": small | (params or {})} | keys


def packtune(*arguments, **options):
    command = [*PACKTUNE, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def bare_environment(path):
    """A virtual environment that borrows this one's libraries, but not its editable packtune."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    site = next(path.glob("lib/*/site-packages"))
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    return path


def prepare_as_stored(spec):
    """As the folder of a sweep that packtune 0.1 began would prepare it."""
    reader = SpecReader(spec, ())
    return prepare_spec(reader.spec.under_defaults(1), reader.document)


def trainer_for(spec, overrides=()):
    prepared = prepare(spec, overrides)
    return start_trainer(prepared.runs, Allocation(), {}, StallWatch(60))


def training_for(spec, out, overrides=(), **job_options):
    """All of a spec's runs as one trial, in this process."""
    from packtune.worker.training import Training

    prepared = prepare(spec, overrides)
    request = prepared.spec.evaluation and EvaluationRequest(
        prepared.spec.evaluation, prepared.spec.evaluation_id, at_pauses=False
    )
    jobs = tuple(
        Job(r, prepared.spec.stop, evaluation=request, **job_options) for r in prepared.runs
    )
    write_manifest(out, prepared)
    spec = TrialSpec(jobs, Allocation(), str(out), prepared.spec.recovery, GIB, tensorboard=True)
    return Training(spec, "trial")


def write_manifest(out, prepared, complete=True):
    spec, folder = prepared.spec, Folder(out)
    before = read_manifest(folder.storage)
    manifest = Manifest(
        spec.written(), str(spec.folder), len(prepared.runs), prepared.routing, complete
    )
    manifest.sweep_id, manifest.defaults = before and before.sweep_id, spec.defaults
    manifest.algorithms = spec.declarations
    manifest.sign(folder.key)
    folder.write_manifest(manifest)


def train(spec, out, overrides=(), **job_options):
    training = training_for(spec, out, overrides, **job_options)
    try:
        training.advance(float("inf"))
    finally:
        training.close(save=False)
    return load(out)


def render(sweep, *arguments, **options):
    return formats.render(sweep.internal, *arguments, **options)


def fingerprints(sweep):
    originals = sweep.runs[sweep.runs["rerun"] == 0]
    return dict(zip(originals["run_id"], originals["fingerprint"], strict=True))


def learnt(sweep):
    history = sweep.history
    return history[sorted(name for name in history.columns if not name.endswith("seconds"))]


def scripted(out, spec, curve, complete=True):
    """A sweep folder with made-up results. `curve(run)` gives a run's scores, or its status."""
    prepared, folder = prepare(spec), Folder(out)
    write_manifest(out, prepared, complete)
    for run in prepared.runs:
        folder.write_record(scripted_record(run, curve(run)))
    return load(out)


def scripted_record(run, scores):
    if isinstance(scores, str):
        return RunRecord.of(run, status=scores, error=f"scripted to be {scores}")
    record = RunRecord.of(run, status="finished", process=f"process {run.rerun}", device="cpu")
    for index, score in enumerate(scores, start=1):
        counts = {"iteration": index, "steps": 1000 * index, "episodes": 60 * index}
        row = counts | {"score": score, "seconds": index, "fingerprint": str(score)}
        record.extend({column: [value] for column, value in row.items()})
    record.trial_seconds = record.seconds
    return record


# Learner's share, env runners with 0.1 each, and the published trials at once on one card.
RECIPE_1 = [(0.5, 0, 2), (0.3, 0, 3), (0.25, 0, 4), (0.2, 1, 3), (0.2, 2, 2), (0.4, 2, 1)]


def wait_for(condition, seconds=300):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def most_at_once(runs):
    trials = runs.groupby("trial_id").agg(started=("started", "min"), ended=("ended", "max"))
    return max(((trials["started"] <= t) & (t < trials["ended"])).sum() for t in trials["started"])
