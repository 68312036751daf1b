"""Runs one spec's sweep as a whole command, in packtune or in a peer."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from timing import PACKTUNE, Timing, timed

import analysis
from packtune.search_spaces.reading.document import read_document

HERE = Path(__file__).parent
REFERENCE = read_document(HERE / "reference.yaml").data


@dataclass(frozen=True)
class Result:
    """`rate` is the steady env steps a second of one trial. `runs` has `lr` and `score`."""

    timing: Timing
    rate: float
    runs: pd.DataFrame
    history: pd.DataFrame | None = None
    began: float = 0.0


def ours(
    spec: dict,
    *overrides: str,
    cache: str | None = None,
    env: dict[str, str] | None = None,
    simulates: bool = False,
) -> Result:
    """The rate leaves out the iterations that compile, and on a card those that record graphs."""
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "spec.json").write_text(json.dumps(spec))
        command = [*PACKTUNE, "run", f"{scratch}/spec.json", "--out", f"{scratch}/out"]
        command += [part for override in overrides for part in ("--set", override)]
        command += ["--simulate-gpus", "1"] if simulates else []
        began = time.time()
        timing = timed(command, (env or {}) | ({"XDG_CACHE_HOME": cache} if cache else {}))
        sweep = analysis.load(f"{scratch}/out")
        runs, history = sweep.runs, sweep.history
    history = history.merge(runs[["run_id", "trial_id", "device"]])
    later = history.assign(added=history.groupby("run_id")["steps"].diff())
    later = later[later["iteration"] > later["device"].map(lambda each: 1 if each == "cpu" else 3)]
    seconds = later.groupby(["trial_id", "iteration"])["iteration_seconds"].max().sum()
    return Result(timing, later["added"].sum() / seconds, runs, history, began)


def peer(script: str, spec: dict, python: str = sys.executable, env: dict | None = None) -> Result:
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "spec.json").write_text(json.dumps(spec))
        timing = timed([python, str(HERE / "peers" / script), f"{scratch}/spec.json"], env)
    runs = pd.DataFrame(json.loads(timing.output.splitlines()[-1]))
    return Result(timing, runs["steps"].sum() / runs["core_seconds"].sum(), runs)


def peer_python(name: str) -> str:
    """A peer that needs JAX gets an environment of its own."""
    venv, requirements = HERE.parent / f".venv-{name}", HERE / "peers" / f"{name}-requirements.txt"
    installed, wanted = venv / "installed", requirements.read_text()
    if not installed.exists() or installed.read_text() != wanted:
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin/pip", "install", "--quiet", "-r", requirements], check=True)
        installed.write_text(wanted)
    return str(venv / "bin/python")
