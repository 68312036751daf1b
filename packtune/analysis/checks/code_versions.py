"""Says which runs were trained with which version of the user's code and of the packages."""

from collections.abc import Iterator

import pandas as pd

from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.display import first_few, plural
from packtune.analysis.results.loading import Results
from packtune.provenance.code_hashes import GONE

_PACKAGES = ("packtune", "torch", "gymnasium", "numpy")

_RunsByVersion = dict[str, list[str]]


def _with_results(results: Results) -> pd.DataFrame:
    runs = results.originals
    return runs[(runs["iterations"] > 0) | (runs["status"] == "diverged")].sort_values("started")


def _mixed(found: Iterator[tuple[str, str, str]]) -> dict[str, _RunsByVersion]:
    """Group (name, version, run id) triples, and keep the names that have several versions."""
    runs: dict[str, _RunsByVersion] = {}
    for name, version, run_id in found:
        runs.setdefault(name, {}).setdefault(version, []).append(run_id)
    return {name: versions for name, versions in sorted(runs.items()) if len(versions) > 1}


def _mixed_files(results: Results) -> dict[str, _RunsByVersion]:
    accepted = results.manifest.accepted_code
    removed = {name: [GONE] for name, versions in accepted.items() if GONE in versions}
    return _mixed(
        (name, version, run_id)
        for run_id, code in _with_results(results)[["run_id", "code"]].to_numpy()
        for name, versions in (removed | code).items()
        for version in dict.fromkeys(versions)
    )


def _mixed_packages(results: Results) -> dict[str, _RunsByVersion]:
    return _mixed(
        (name, version, run_id)
        for run_id, conditions in _with_results(results)[["run_id", "replay"]].to_numpy()
        for name, version in [
            *((name, conditions[name]) for name in _PACKAGES if name in conditions),
            *conditions.get("env_packages", {}).items(),
        ]
    )


def version_remarks(results: Results) -> list[str]:
    """A sentence for each file or package in which the runs differ."""
    return [
        f"The runs differ in {name}: "
        + "; ".join(
            f"version {version} in {plural(len(ids), 'run')} ({first_few(ids)})"
            for version, ids in versions.items()
        )
        + "."
        for name, versions in (_mixed_files(results) | _mixed_packages(results)).items()
    ]


def judge_code(results: Results) -> Verdict | None:
    """The verdict `code`, if runs differ in the user's code. It passes if that was accepted."""
    mixed, accepted = _mixed_files(results), results.manifest.accepted_code
    if not mixed:
        return None
    if files := [name for name in mixed if mixed[name].keys() - accepted.get(name, [])]:
        return Verdict(
            "code",
            "fail",
            f"{first_few(files)} changed while the sweep ran, so its runs are not comparable; "
            "choose another --out, or run again with --accept-code-change",
        )
    return Verdict("code", "pass", f"the runs differ in {first_few(list(mixed))}, as was accepted")
