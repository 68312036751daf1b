"""Writes tests/data/rliable.json: rliable's figures for seeded scores, which a test holds ours to.

Run it in an environment of its own, with `pip install rliable 'arch<8' 'pandas<3'`.
"""

import json
from importlib.metadata import version
from pathlib import Path

import numpy as np
from rliable import library, metrics

RESAMPLES = 50_000


def main() -> None:
    draws, thresholds = np.random.default_rng(0), np.linspace(0, 1, 11)
    # Seven seeds on five envs, which differ more than the seeds do.
    first, second = (
        draws.normal(np.linspace(0.1, 0.9, 5) - lag, 0.1, (7, 5)).round(2) for lag in (0, 0.05)
    )
    np.random.seed(0)
    iqm, iqm_ends = library.get_interval_estimates(
        {"": first}, lambda scores: np.array([metrics.aggregate_iqm(scores)]), reps=RESAMPLES
    )
    better, better_ends = library.get_interval_estimates(
        {"": (first, second)}, metrics.probability_of_improvement, reps=RESAMPLES
    )
    profile, _ = library.create_performance_profile({"": first}, thresholds, reps=10)
    found = {
        "first": first,
        "second": second,
        "thresholds": thresholds,
        "iqm": iqm[""][0],
        "iqm_interval": iqm_ends[""].ravel(),
        "improvement": better[""],
        "improvement_interval": better_ends[""].ravel(),
        "profile": profile[""],
    }
    data = {"rliable": version("rliable")} | {n: np.asarray(v).tolist() for n, v in found.items()}
    (Path(__file__).parent.parent / "tests/data/rliable.json").write_text(json.dumps(data) + "\n")


if __name__ == "__main__":
    main()
