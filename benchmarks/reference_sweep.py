"""The 32-run reference sweep, start-up included, beside a plain Tune + RLlib script."""

import json
import sys
import tempfile
from pathlib import Path

import pandas as pd
from timing import PACKTUNE, Timing, machine, print_table, timed

import analysis
from packtune.search_spaces.document import read_document

HERE = Path(__file__).parent


def ours(spec: Path, out: Path) -> tuple[Timing, pd.DataFrame]:
    timing = timed([*PACKTUNE, "run", str(spec), "--out", str(out)])
    runs = analysis.load(out).runs
    in_trial = runs.groupby("trial_id")["seconds"]
    return timing, runs.assign(core_seconds=in_trial.transform("max") / in_trial.transform("size"))


def peer(script: str, spec: Path) -> tuple[Timing, pd.DataFrame]:
    timing = timed([sys.executable, str(HERE / "peers" / script), str(spec)])
    return timing, pd.DataFrame(json.loads(timing.output.splitlines()[-1]))


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        spec = Path(scratch, "spec.json")
        spec.write_text(json.dumps(read_document(HERE / "reference.yaml").data))
        results = {"packtune": ours(spec, Path(scratch, "out"))}
        results["Tune + RLlib"] = peer("tune_rllib.py", spec)
    print(machine())
    print_table(
        ["trainer", "wall clock", "x packtune's", "steps/s a core", "memory", "mean score by lr"],
        [
            [
                name,
                f"{timing.seconds:.1f} s",
                f"{timing.seconds / results['packtune'][0].seconds:.1f}",
                f"{runs['steps'].sum() / runs['core_seconds'].sum():,.0f}",
                f"{timing.peak_memory / 1e9:.2f} GB",
                " / ".join(f"{score:.0f}" for score in runs.groupby("lr")["score"].mean()),
            ]
            for name, (timing, runs) in results.items()
        ],
    )


if __name__ == "__main__":
    main()
