"""A sweep folder of made-up runs, with all the columns of real ones."""

import math
from pathlib import Path

import numpy as np

from packtune.store.folder import Folder
from packtune.store.manifest import Manifest
from packtune.store.runs.records import RunRecord
from packtune.sweeps.preparation.preparing import prepare

SEEDS, ITERATIONS, STACK = 5, 100, 25
NUMBERS = "total_loss policy_loss vf_loss entropy kl kl_coeff learning_rate episode_length"
NUMBERS += " iteration_seconds sample_seconds learn_seconds"


def write_made_up_sweep(out: Path, runs: int) -> None:
    params = {
        "lr": {"loguniform": [1e-5, 1e-1]},
        "gamma": {"one_minus_loguniform": [0.8, 0.999]},
        "clip_param": {"uniform": [0.1, 0.4]},
        "precision": {"grid": ["fp32", "bf16-mixed"]},
    }
    search = {"method": "random", "samples": runs // SEEDS // 2}
    spec = {"name": "made up", "env": "CartPole-v1", "params": params, "search": search}
    prepared = prepare(spec | {"seeds": SEEDS, "stop": {"steps": 4096 * ITERATIONS}})
    folder, random = Folder(out), np.random.default_rng(0)
    folder.write_manifest(
        Manifest(prepared.spec.written(), ".", runs, prepared.routing, complete=True)
    )
    counts = np.arange(1, ITERATIONS + 1)
    for index, run in enumerate(prepared.runs):
        rate = math.exp(-abs(math.log10(run.params.lr) + 3) + random.normal(0, 0.2))
        history = {name: random.random(ITERATIONS).tolist() for name in NUMBERS.split()}
        for name in ("fingerprint", "returns_hash", "lengths_hash", "weights_hash"):
            history[name] = [f"{n:016x}" for n in random.integers(2**63, size=ITERATIONS).tolist()]
        curves = {"iteration": counts, "steps": 4096 * counts, "episodes": 50 * counts}
        curves |= {"seconds": counts / 2, "score": 20 + 480 * np.tanh(rate * counts / 40)}
        history |= {name: curve.tolist() for name, curve in curves.items()}
        trial = index // STACK
        facts = {name: history[name][-1] for name in ("score", "steps", "episodes", "seconds")}
        facts |= {"started": 52.0 * (trial // 8), "ended": 52.0 * (trial // 8) + 50}
        facts |= {"trial_id": str(trial), "actors": [{"node": "one", "gpu_ids": [trial % 2]}]}
        facts |= {"status": "finished", "iterations": ITERATIONS, "trial_seconds": 50 / STACK}
        folder.write_record(RunRecord.of(run, history=history, simulated=True, **facts))
