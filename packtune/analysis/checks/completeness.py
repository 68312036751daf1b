"""Judges whether a sweep has all its runs, and whether its files are whole."""

from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.report.display import first_few, plural
from packtune.analysis.results.base import Results
from packtune.analysis.results.contents import Holdings
from packtune.store.files.layout import MANIFEST
from packtune.store.folder import REPAIR


def judge_runs(sweep: Results) -> Verdict:
    """It passes where every run has ended, none has failed, and there is a winner."""
    holdings = sweep._holdings
    counts = dict(holdings.originals["status"].value_counts())
    if holdings.unrecorded > 0 and not holdings.manifest.complete:
        counts["not started"] = holdings.unrecorded
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"
    faults = [
        f"run {run.run_id}: {run.error}"
        for run in sweep.runs[sweep.runs["status"] == "failed"][:1].itertuples()
    ]
    if holdings.is_running:
        detail = "; ".join([tally, *faults, "the sweep is running"])
        return Verdict("runs", "fail" if faults else "running", detail)
    if not holdings.is_complete:
        faults.append(_gap(holdings))
    elif "paused" in counts and sweep.configs[["score", "objective"]].isna().all(axis=None):
        faults.append("the time ran out before any config had a result; raise search.seconds")
    elif not faults and not counts.keys() & {"finished", "paused"}:
        faults.append("no run finished, so there is no winner")
    elif not faults and sweep._why_no_winner:
        faults.append(f"there is no winner: {sweep._why_no_winner}")
    return Verdict("runs", "fail" if faults else "pass", "; ".join([tally, *faults]))


def _gap(holdings: Holdings) -> str:
    """Why a sweep that no driver works on is not complete."""
    if holdings.unrecorded < 0 and holdings.manifest.complete:
        surplus = plural(-holdings.unrecorded, "record")
        return f"runs/ holds {surplus} more than the sweep planned; `packtune run` names them"
    if holdings.missing:
        reasons = holdings.inventory.strays
        names = [f"{n} ({reasons[n]})" if n in reasons else n for n in holdings.missing]
        return f"missing: {first_few(names)}; {REPAIR}"
    if holdings.unlisted:
        return f"{MANIFEST} does not list {first_few(holdings.unlisted)}; {REPAIR}"
    if not holdings.manifest.complete:
        return "the sweep was interrupted; run it again to resume"
    if holdings.unrecorded:
        return f"runs/ lacks {plural(holdings.unrecorded, 'record')}; {REPAIR}"
    return f"not ended: {first_few(holdings.unended)}; run the sweep again to resume"


def judge_files(sweep: Results) -> Verdict | None:
    """A failing verdict that names the damaged checkpoints, policies and batches, if any."""
    # A running sweep replaces its files while they are read, and verifies each before it uses it.
    if sweep._holdings.is_running or not (damaged := sweep._holdings.damaged):
        return None
    return Verdict("files", "fail", f"{first_few(list(map(str, damaged)))}; {REPAIR}")
