"""The reports of a user's trainer: how they are read, logged, and grouped into history rows."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from packtune.engines.trainer import IterationResult
from packtune.search_spaces.schema.metrics import MAX_METRICS

# A row is at least this much further than the one before, so a history has a few thousand at most.
_GROWTH = 1.002
_NEARLY_ALL = 0.9
_LONGEST_LINE = 2**20
_ESCAPE_CODE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b]*(?:\x07|\x1b\\))")


def without_colour(text: str) -> str:
    return _ESCAPE_CODE.sub("", text)


class Lines:
    """Splits a stream of bytes into whole lines. One that is longer than a MiB is dropped."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """Return the lines that `data` completes. Empty data ends the stream; a CR ends a line."""
        *lines, rest = (self._rest + (data or b"\n").replace(b"\r", b"\n")).split(b"\n")
        self._rest = rest if len(rest) <= _LONGEST_LINE else b"-"
        return lines


class Report(NamedTuple):
    """One report of a user's trainer: a score, or only metrics, at a step.

    `seconds` count from the run's start.
    """

    steps: int
    score: float | None
    metrics: Mapping[str, float]
    seconds: float = 0.0


WITHDRAWN = Report(-1, None, {})
"""A marker that cancels a script's scores so far, when a preferred source begins to report."""


class Origin(NamedTuple):
    """The step budget and the code's hashes with which a run began. It heads its `ReportLog`."""

    budget: int | None = None
    code: Mapping[str, str] = {}


class BadReport(Exception):
    """Raised for a report that cannot be used. It fails the run, with a message for the user."""


class Rows:
    """Groups reports into history rows, by their steps alone so that a rerun has the same rows.

    The first report that reaches one of the `marks`, such as a rung, always ends a row.
    """

    def __init__(self, metrics: Iterable[str], marks: Iterable[int | None]) -> None:
        self._marks = [mark for mark in marks if mark]
        self._metrics: dict[str, list[float]] = {name: [] for name in metrics}
        self._scores: list[float] = []
        self._entered = self.steps = 0
        self._seconds = self._entered_seconds = 0.0
        self._longest_gap = 0
        self.given: set[str] = set()
        """The metrics that have had a value."""

    def add(self, report: Report) -> None:
        for name, value in report.metrics.items():
            has_room = name in self._metrics or len(self._metrics) < MAX_METRICS
            if has_room and math.isfinite(value):
                self._metrics.setdefault(name, []).append(value)
                self.given.add(name)
        if report.score is not None:
            self._scores.append(report.score)
            self._longest_gap = max(self._longest_gap, self.steps and report.steps - self.steps)
            self.steps, self._seconds = max(self.steps, report.steps), report.seconds

    def is_far_short_of(self, budget: int) -> bool:
        """Whether the trainer ended well before its budget, allowing for gaps between reports."""
        return self.steps <= budget / 2 or self.steps + self._longest_gap < _NEARLY_ALL * budget

    @property
    def has_scores(self) -> bool:
        return bool(self._scores)

    @property
    def is_due(self) -> bool:
        is_at_mark = any(self._entered < mark <= self.steps for mark in self._marks)
        return is_at_mark or self.steps > self._entered * _GROWTH

    def take_metrics(self) -> dict[str, np.ndarray]:
        taken = {name: np.array(values, float) for name, values in self._metrics.items()}
        self._metrics = {name: [] for name in taken}
        return taken

    def take(self) -> IterationResult:
        """Close the current row, and return it as an iteration. Each score counts as an episode."""
        row = IterationResult(
            self.steps - self._entered,
            [(score, 0) for score in self._scores],
            {},
            np.empty(0, np.float32),
            metrics=self.take_metrics(),
            seconds=max(self._seconds - self._entered_seconds, 0),
        )
        self._scores, self._entered, self._entered_seconds = [], self.steps, self._seconds
        return row


class ReportLog:
    """A file of a run's reports, as JSON lines, from which a resumed run's history is rebuilt.

    The run's record cannot do that, since it may lag behind the trainer's own checkpoint.
    """

    def __init__(self, path: Path) -> None:
        self._path = path

    def _lines(self) -> list[bytes]:
        return self._path.read_bytes().splitlines() if self._path.exists() else []

    def origin(self) -> Origin:
        try:
            return Origin(**json.loads(self._lines()[0]))
        except (IndexError, ValueError, TypeError):
            return Origin()

    def read(self) -> list[Report]:
        """Read the logged reports, up to any line that a crash has cut short."""
        reports = []
        for line in self._lines()[1:]:
            try:
                reports.append(Report(*json.loads(line)))
            except (ValueError, TypeError):
                break
        return reports

    def write(self, reports: Iterable[Report], origin: Origin) -> None:
        draft = self._path.with_suffix(".partial")
        draft.write_text(_as_lines([origin._asdict(), *reports]))
        draft.replace(self._path)

    def append(self, reports: Iterable[Report]) -> None:
        with self._path.open("a") as file:
            file.write(_as_lines(reports))


def _as_lines(entries: Iterable[object]) -> str:
    return "".join(json.dumps(each) + "\n" for each in entries)
