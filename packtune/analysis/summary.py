"""What every readable report says of a sweep, as plain text."""

from collections import Counter

import pandas as pd

from packtune.analysis.display import cell, printable
from packtune.analysis.statistics import MIN_SEEDS_FOR_INTERVAL
from packtune.analysis.sweep import Sweep
from packtune.analysis.verdicts import plural

Grid = tuple[list[str], list[list[str]]]


def headline(sweep: Sweep) -> str:
    spec, runs = sweep._spec, sweep.runs[sweep.runs["rerun"] == 0]
    engines = " and ".join(sorted(set(runs["engine"]))) or "no"
    places = ", ".join(sorted(set(runs["device"].dropna()))) or "no device yet"
    return printable(
        f"{spec.name}: {spec.algorithm} on {spec.env}, {plural(len(sweep.configs), 'config')}, "
        f"{plural(len(runs), 'run')}, {engines} engine, on {places}"
        + " with simulated GPUs"
        * bool(runs["simulated"].any())
    )


def _rounded(value: float) -> str:
    return cell(value if abs(value) >= 1e4 else float(f"{value:.4g}"))


def ranking(sweep: Sweep, most: int | None = None) -> Grid:
    configs = sweep.configs[:most]
    columns = {"rank": [str(rank + 1) for rank in range(len(configs))]}
    columns["config"] = list(configs["config_id"])
    for name in sweep._spec.searched:
        columns[name] = [cell(value) for value in configs.get(name, [None] * len(configs))]
    columns["score"] = [_rounded(score) for score in configs["score"]]
    columns["95% interval"] = [
        "-" if pd.isna(low) else f"{_rounded(low)} to {_rounded(high)}"
        for low, high in zip(configs["ci_low"], configs["ci_high"], strict=True)
    ]
    columns["seeds"] = [cell(seeds) for seeds in configs["seeds"]]
    if configs["reached"].notna().any():
        columns["reached"] = [
            "-" if pd.isna(share) else f"{share:.0%}" for share in configs["reached"]
        ]
        columns["steps to target"] = [cell(steps) for steps in configs["steps_to_target"].round()]
    if (configs["status"] != "finished").any() or configs["broken"].any():
        columns["status"] = [
            status + f", {broken} broke" * (0 < broken < seeds)
            for status, broken, seeds in configs[["status", "broken", "seeds"]].to_numpy()
        ]
    return list(columns), [list(row) for row in zip(*columns.values(), strict=True)]


def remarks(sweep: Sweep) -> list[str]:
    """How to read the ranking."""
    lines = []
    if sweep._spec.stop.reward is not None:
        lines.append(
            f"Runs stop at a score of {sweep._spec.stop.reward:g}, so configs rank by the share of "
            "seeds that reach it, then by steps."
        )
    if len(sweep._spec.seeds) < MIN_SEEDS_FOR_INTERVAL:
        lines.append(f"Too few seeds for an interval: it takes {MIN_SEEDS_FOR_INTERVAL}.")
    return lines


def incidents(sweep: Sweep) -> list[str]:
    """Runs that did not simply finish, by cause."""
    found: Counter[str] = Counter()
    for status, error, notes, resumed in sweep.runs[
        ["status", "error", "notes", "resumed"]
    ].to_numpy():
        found.update([f"{status}: {error}"] * isinstance(error, str) + list(notes))
        found.update(["resumed inexactly"] * (resumed == "inexactly"))
    return [printable(f"{plural(count, 'run')}: {text}") for text, count in found.most_common()]
