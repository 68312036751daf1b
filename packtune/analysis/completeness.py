"""Judges whether a sweep has all its runs, and whether its files are whole."""

from packtune.analysis.display import first_few, plural
from packtune.analysis.sweep import Sweep
from packtune.analysis.verdicts import Verdict
from packtune.search_spaces.configs import run_key
from packtune.store.folder import REPAIR
from packtune.store.layout import record_name


def is_running(sweep: Sweep) -> bool:
    return sweep._has_driver and not sweep.complete


def judge_runs(sweep: Sweep) -> Verdict:
    """It passes where every run has ended, none has failed, and at least one has finished."""
    counts = dict(sweep._originals["status"].value_counts())
    if sweep._unrecorded > 0 and not sweep._manifest.complete:
        counts["not started"] = sweep._unrecorded
    tally = ", ".join(f"{count} {status}" for status, count in counts.items()) or "none"
    faults = [
        f"run {run.run_id}: {run.error}"
        for run in sweep.runs[sweep.runs["status"] == "failed"][:1].itertuples()
    ]
    if is_running(sweep):
        detail = "; ".join([tally, *faults, "the sweep is running"])
        return Verdict("runs", "fail" if faults else "running", detail)
    if gap := _gap(sweep):
        faults.append(gap)
    elif not faults and "finished" not in counts:
        faults.append("no run finished, so there is no winner")
    return Verdict("runs", "fail" if faults else "pass", "; ".join([tally, *faults]))


def _gap(sweep: Sweep) -> str | None:
    """Why a sweep that no driver works on is not complete."""
    if sweep._unrecorded < 0:
        surplus = plural(-sweep._unrecorded, "record")
        return f"runs/ holds {surplus} more than the sweep planned; `packtune run` names them"
    if sweep._missing:
        reasons = sweep._inventory.strays
        names = [f"{n} ({reasons[n]})" if n in reasons else n for n in sweep._missing]
        return f"missing: {first_few(names)}; {REPAIR}"
    if not sweep._manifest.complete:
        return "the sweep was interrupted; run it again to resume"
    if sweep._unrecorded:
        return f"runs/ lacks {plural(sweep._unrecorded, 'record')}; {REPAIR}"
    if unended := [record_name(run_key(each, 0)) for each in sweep._left_running["run_id"]]:
        return f"not ended: {first_few(unended)}; run the sweep again to resume"
    return None


def judge_files(sweep: Sweep) -> Verdict | None:
    """A failing verdict that names the damaged checkpoints, policies and batches, if any."""
    # A running sweep replaces its files while they are read, and verifies each before it uses it.
    if is_running(sweep) or not sweep._damaged:
        return None
    return Verdict("files", "fail", f"{first_few(list(map(str, sweep._damaged)))}; {REPAIR}")
