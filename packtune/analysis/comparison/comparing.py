"""The public interface for comparing sweeps: `compare_sweeps`."""

import os
from collections.abc import Iterable, Sequence
from typing import Literal

import pandas as pd

from packtune.analysis.comparison.entries import entries_of
from packtune.analysis.comparison.notes import notes
from packtune.analysis.comparison.table import comparison_frame
from packtune.analysis.comparison.terms import equal_terms
from packtune.analysis.results.loading import load_results
from packtune.analysis.sweep import Sweep
from packtune.store.files.storage import Location


def compare_sweeps(
    sweeps: Iterable[Sweep | Location],
    *,
    labels: Sequence[str] = (),
    objective: str | None = None,
    direction: Literal["max", "min"] | None = None,
    same_task: bool = False,
) -> pd.DataFrame:
    """Compare the winners of several sweeps or folders with that of the last, the baseline.

    The frame has a row for each, with its `value`, its `difference` from the baseline, their 95%
    intervals and its tuning budget. With a list of envs, rows for each env follow. The keywords are
    the options of `packtune compare`, and `attrs["notes"]` has its notes.

    Raises `BadInput` where the sweeps cannot be compared on equal terms.
    """
    given = [sweeps] if isinstance(sweeps, str | os.PathLike | Sweep) else sweeps
    folders = [each.internal if isinstance(each, Sweep) else load_results(each) for each in given]
    names = [labels] if isinstance(labels, str) else list(map(str, labels))
    terms = equal_terms(entries_of(folders, names), objective, direction, same_task)
    frame = comparison_frame(terms)
    frame.attrs["notes"] = notes(terms, frame)
    return frame
