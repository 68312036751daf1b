"""The reproducibility check: whether reruns match their originals, and where they first differ."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.checks.verdicts import (
    Verdict,
    neighbours_of,
    not_comparable,
    why_stack_is_gone,
)
from packtune.analysis.display import plural
from packtune.search_spaces.schema.metrics import METRICS_PREFIX

# In the order in which an iteration produces them, so the first to differ is nearest the cause.
_SAMPLED = {"steps": "steps", "returns_hash": "episode returns", "lengths_hash": "episode lengths"}
_DERIVED = {"run_id", "rerun", "iteration", "score", "episodes", "episode_length", "fingerprint"}


def first_difference(original: pd.DataFrame, rerun: pd.DataFrame) -> str | None:
    """Say where a rerun's history first differs, or None. Timings and metrics are ignored."""
    statistics = [
        name
        for name in original.columns
        if name not in (*_SAMPLED, *_DERIVED, "weights_hash")
        and not name.endswith("seconds")
        and not name.startswith(("evaluation_", METRICS_PREFIX))
    ]
    quantities = _SAMPLED | dict(zip(statistics, statistics, strict=True))
    quantities["weights_hash"] = "weights"
    common, found = min(len(original), len(rerun)), []
    for order, (column, label) in enumerate(quantities.items()):
        ours, theirs = original[column].to_numpy()[:common], rerun[column].to_numpy()[:common]
        for row in np.flatnonzero((ours != theirs) & ~(pd.isna(ours) & pd.isna(theirs)))[:1]:
            values = "" if column.endswith("_hash") else f" ({ours[row]} against {theirs[row]})"
            found.append((row, order, f"iteration {row + 1}, in {label}{values}"))
    if found:
        return min(found)[2]
    if len(original) != len(rerun):
        return f"iteration {common + 1}, which only one of them reached"
    return None


def _conditions(run: Any) -> dict[str, Any]:
    """The versions, hardware and code with which a row of `runs` was trained, as one mapping."""
    # packtune's own version is left out, since `arithmetic` says whether two compute alike.
    left_out = ("env_code", "model_code", "env_packages", "packtune")
    facts = {name: value for name, value in run.replay.items() if name not in left_out}
    code = {name: " then ".join(versions) for name, versions in run.code.items()}
    return facts | run.replay.get("env_packages", {}) | code


def _likely_cause(original: dict[str, Any], rerun: dict[str, Any]) -> str:
    """Point to a likely cause of a mismatch, from what each run recorded of how it ran."""
    changed = [
        f"{name} {original[name]} against {rerun[name]}"
        for name in sorted(original.keys() & rerun.keys())
        if original[name] != rerun[name]
    ]
    if changed:
        return "they also differ in " + ", ".join(changed)
    return "versions and hardware are the same, so look for unseeded randomness in the env"


def judge_reruns(
    runs: pd.DataFrame,
    history: pd.DataFrame,
    numbers: Sequence[int],
    only: Collection[str] | None = None,
) -> Verdict:
    """The verdict on reproducibility: each finished run needs a matching rerun of each number.

    With `only`, just the runs with those ids do.
    """
    rows = history.groupby(["run_id", "rerun"]).indices
    by_key = {(run.run_id, run.rerun): run for run in runs.itertuples()}
    originals = [run for run in by_key.values() if run.rerun == 0 and run.status == "finished"]
    originals = [run for run in originals if only is None or run.run_id in only]
    known = {r.run_id: (r.status, r.resumed, r.replay) for r in by_key.values() if r.rerun == 0}
    matched, mismatches = 0, []
    missing: Counter[str] = Counter()
    for original in originals:
        for number in numbers:
            rerun = by_key.get((original.run_id, number))
            reason = not_comparable(original.algorithm, original.replay, original.resumed)
            reason = reason or why_stack_is_gone(original.replay, known)
            if reason := reason or _why_unusable(original, rerun):
                missing[reason] += 1
                continue
            assert rerun is not None
            curves = (history.iloc[rows.get((original.run_id, n), [])] for n in (0, number))
            revisions = [each.replay.get("arithmetic") for each in (original, rerun)]
            if not (difference := first_difference(*curves)):
                matched += 1
            elif revisions[0] != revisions[1]:
                change = "packtune's arithmetic was revision {}, and is {} in the rerun"
                missing[change.format(*revisions)] += 1
            else:
                mismatches.append(
                    f"run {original.run_id} (seed {original.seed}) and its rerun first differ at "
                    f"{difference}; {_likely_cause(_conditions(original), _conditions(rerun))}"
                )
    tally = f"{matched} of {plural(len(originals) * len(numbers), 'rerun')} match bit for bit"
    if mismatches:
        return Verdict("reruns", "fail", f"{tally}; {mismatches[0]}")
    if missing or not matched:
        reasons = ", ".join(f"{why} ({n})" for why, n in missing.items()) or "no run has finished"
        return Verdict("reruns", "not compared", f"{tally}; not compared: {reasons}")
    return Verdict("reruns", "pass", f"{tally}, each trained in another process")


def _why_unusable(original: Any, rerun: Any) -> str | None:
    """Why a rerun cannot serve to check its original, or None if it can."""
    if rerun is None or rerun.status == "running":
        return "not rerun yet"
    if rerun.status == "finished" and rerun.iterations < original.iterations:
        return "not rerun since it was extended"
    if rerun.status in ("failed", "skipped"):
        return f"the rerun {'failed' if rerun.status == 'failed' else 'was skipped'}: {rerun.error}"
    if neighbours_of(rerun.replay) != neighbours_of(original.replay):
        return "the rerun shared its simulator with other runs than the original did"
    return "rerun in the original's process" if rerun.process == original.process else None
