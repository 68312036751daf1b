"""Judges whether a sweep has all its runs, and whether its files are whole."""

from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.display import first_few, plural
from packtune.analysis.results.loading import Results
from packtune.store.files.layout import MANIFEST
from packtune.store.folder import REPAIR


def judge_runs(results: Results) -> Verdict:
    """The verdict `runs`. It passes if every run has ended, none failed, and there is a winner."""
    counts = dict(results.originals["status"].value_counts())
    if results.unrecorded > 0 and not results.manifest.complete:
        counts["not started"] = results.unrecorded
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"
    failed = results.runs[results.runs["status"] == "failed"]
    faults = [f"run {run.run_id}: {run.error}" for run in failed[:1].itertuples()]
    if results.is_running:
        detail = "; ".join([tally, *faults, "the sweep is running"])
        return Verdict("runs", "fail" if faults else "running", detail)
    if not results.complete:
        faults.append(_gap(results))
    elif "paused" in counts and results.configs[["score", "objective"]].isna().all(axis=None):
        faults.append("the time ran out before any config had a result; raise search.seconds")
    elif not faults and not counts.keys() & {"finished", "paused"}:
        faults.append("no run finished, so there is no winner")
    elif not faults and results.why_no_winner:
        faults.append(f"there is no winner: {results.why_no_winner}")
    return Verdict("runs", "fail" if faults else "pass", "; ".join([tally, *faults]))


def _gap(results: Results) -> str:
    """Say why a sweep that is no longer running is incomplete, and what to do about it."""
    if results.unrecorded < 0 and results.manifest.complete:
        surplus = plural(-results.unrecorded, "record")
        return f"runs/ holds {surplus} more than the sweep planned; `packtune run` names them"
    if results.missing:
        reasons = results.inventory.strays
        names = [f"{n} ({reasons[n]})" if n in reasons else n for n in results.missing]
        return f"missing: {first_few(names)}; {REPAIR}"
    if results.unlisted:
        return f"{MANIFEST} does not list {first_few(results.unlisted)}; {REPAIR}"
    if not results.manifest.complete:
        return "the sweep was interrupted; run it again to resume"
    if results.unrecorded:
        return f"runs/ lacks {plural(results.unrecorded, 'record')}; {REPAIR}"
    return f"not ended: {first_few(results.unended)}; run the sweep again to resume"


def judge_files(results: Results) -> Verdict | None:
    """A failing verdict that names the damaged checkpoints, policies and batches, if any."""
    # A running sweep replaces its files while they are read, and verifies each before it uses it.
    if results.is_running or not (damaged := results.damaged):
        return None
    return Verdict("files", "fail", f"{first_few(list(map(str, damaged)))}; {REPAIR}")
