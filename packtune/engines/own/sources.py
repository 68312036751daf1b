"""Reads a script's reports: JSON lines on its standard output, and TensorBoard's event files."""

import contextlib
import json
import time
from collections.abc import Collection, Iterator
from pathlib import Path

from packtune.engines.own.reports import BadReport, Report
from packtune.errors import short_repr
from packtune.store.events import read_scalars

_LONGEST_LINE, _MOST_NAMES = 2**20, 200
_SEARCH_SECONDS = 1.0


class Lines:
    """Cuts a stream into whole lines. One that is longer than a MiB is dropped."""

    def __init__(self) -> None:
        self._rest = b""

    def feed(self, data: bytes) -> list[bytes]:
        """No data means that the stream has ended."""
        *lines, rest = (self._rest + (data or b"\n")).split(b"\n")
        self._rest = rest if len(rest) <= _LONGEST_LINE else b"-"
        return lines


class ScriptReports:
    """Picks the `score` and the `metrics` from all that a script writes. `seen` has every name.

    What the event files in `folder` hold already is from an earlier start, and is passed over.
    """

    def __init__(self, score: str, steps: str, metrics: Collection[str], folder: Path) -> None:
        self._score, self._steps, self._metrics, self._folder = score, steps, metrics, folder
        self._lines, self._search_due = Lines(), 0.0
        self._read_to = {path: path.stat().st_size for path in self._event_files()}
        self._wanted = {score, *metrics}
        self._writers: dict[str, Path] = {}
        self.seen: dict[str, None] = {}

    def _report(self, steps: int, values: dict[str, float]) -> Iterator[Report]:
        if len(self.seen) < _MOST_NAMES:
            self.seen |= dict.fromkeys(values)
        metrics = {name: values[name] for name in self._metrics if name in values}
        if metrics or self._score in values:
            yield Report(steps, values.get(self._score), metrics)

    def from_output(self, data: bytes) -> Iterator[Report]:
        for line in self._lines.feed(data):
            # A progress bar may have drawn on the same line before.
            _, brace, rest = line.strip().rpartition(b"\r")[2].partition(b"{")
            if not brace:
                continue
            line = brace + rest
            try:
                entries = json.loads(line)
            except (ValueError, RecursionError):
                continue
            if not isinstance(score := entries.get(self._score), int | float | None):
                raise BadReport(f"'{self._score}' must be one number; found {short_repr(score)}")
            values = {k: float(v) for k, v in entries.items() if isinstance(v, int | float)}
            steps = values.pop(self._steps, -1.0)
            if self._score in values and not 0 <= steps < 1e18:
                raise BadReport(
                    f"a JSON line has '{self._score}' and no count of steps under "
                    f"'{self._steps}': {short_repr(line.decode(errors='replace'), 200)}; "
                    "script.steps names that key"
                )
            yield from self._report(int(steps) if 0 <= steps < 1e18 else 0, values)

    def _event_files(self) -> list[Path]:
        with contextlib.suppress(FileNotFoundError):  # The script has removed a folder meanwhile.
            return sorted(filter(Path.is_file, self._folder.rglob("*tfevents*")))
        return []

    def from_files(self, is_last: bool) -> Iterator[Report]:
        if is_last or time.monotonic() >= self._search_due:
            self._read_to = dict.fromkeys(self._event_files(), 0) | self._read_to
            self._search_due = time.monotonic() + _SEARCH_SECONDS
        for path in self._read_to:
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                file.seek(self._read_to[path])
                for size, steps, values in read_scalars(file.read()):
                    self._read_to[path] += size
                    yield from self._report(steps, self._with_writer(values, path.parent))

    def _with_writer(self, values: dict[str, float], writer: Path) -> dict[str, float]:
        """A tag also goes by its folder's name and its own, which tells two writers apart."""
        named = {f"{writer.name}/{tag}": value for tag, value in values.items()}
        values = {name: named[name] for name in named if name in self._wanted} | values
        for name in self._wanted & values.keys():
            if (first := self._writers.setdefault(name, writer)) != writer:
                both = " and ".join(str(each.relative_to(self._folder)) for each in (first, writer))
                raise BadReport(f"both {both} have '{name}'; pick one, as in {writer.name}/{name}")
        return values
