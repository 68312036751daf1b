"""Picks a script's reports from all that it prints, logs to W&B and writes for TensorBoard."""

import enum
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from packtune.engines.own.reports import WITHDRAWN, BadReport, Lines, Report, without_colour
from packtune.engines.own.scripts.event_files import EventFiles
from packtune.engines.own.scripts.printed import mappings_in
from packtune.errors import close_name, short_repr
from packtune.secret_values import Mask

_MOST_NAMES, _MOST_LISTED, _MOST_STEPS = 200, 40, 1e18


class Source(enum.IntEnum):
    """The channels on which a script may report. If several carry a name, the first here wins."""

    JSON_OUTPUT = enum.auto()
    WANDB_LOG = enum.auto()
    TENSORBOARD = enum.auto()
    DICT_OUTPUT = enum.auto()
    JSON_ERRORS = enum.auto()
    DICT_ERRORS = enum.auto()
    WANDB_SUMMARY = enum.auto()


class StepCount:
    """Keeps a script's steps rising when its counter restarts, as at each SB3 `learn` call.

    A small step back is taken for a report that came out of order.
    """

    def __init__(self) -> None:
        self._before = self._furthest = self._first = 0

    def total(self, steps: int) -> int:
        if steps < self._furthest and (steps == self._first or steps <= self._furthest // 2):
            self._before, self._furthest = self._before + self._furthest, 0
        self._first = self._first if self._furthest else steps
        self._furthest = max(self._furthest, steps)
        return self._before + steps


class ScriptReports:
    """Turns the `score` and `metrics` that a script prints or logs into `Report`s.

    `seen` has every name that it wrote. `is_reporting` is set by the first JSON line or TensorBoard
    scalar; a printed dict may be only its config. `has_steps` is false where its scores come
    without steps, so that the calls of `wandb.log` are counted instead.
    """

    def __init__(
        self,
        score: str,
        steps: str,
        metrics: Collection[str],
        folder: Path,
        mask: Mask = Mask(),  # noqa: B008
    ) -> None:
        self._score, self._steps, self._metrics, self._mask = score, steps, metrics, mask
        self._wanted = list(dict.fromkeys([score, *metrics]))
        self._lines, self._events = (Lines(), Lines()), EventFiles(folder, self._wanted)
        self._sources: dict[str, Source] = {}
        self._count = StepCount()
        self._mentions = {name: _mention_of(name) for name in self._wanted}
        self._faults: dict[str, str] = {}
        """For each name, what is wrong with the most telling line that has it and was not read."""
        self._faulty_json: str | None = None
        self.seen: dict[str, None] = {}
        self.is_reporting, self.uses_wandb, self.has_steps = False, False, True

    def _report(self, source: Source, steps: int, values: Mapping[str, float]) -> Iterator[Report]:
        if len(self.seen) < _MOST_NAMES:
            self.seen |= dict.fromkeys(values)
        self.is_reporting |= bool(values) and source in (Source.JSON_OUTPUT, Source.TENSORBOARD)
        taken = {}
        for name in (name for name in self._wanted if name in values):
            if source <= (before := self._sources.get(name, source)):
                self._sources[name], taken[name] = source, values[name]
            if source < before and name == self._score:
                self._count, self.has_steps = StepCount(), True
                yield WITHDRAWN
        if taken:
            score = taken.get(self._score)
            metrics = {name: taken[name] for name in self._metrics if name in taken}
            yield Report(steps if score is None else self._count.total(steps), score, metrics)

    def from_output(self, data: bytes, is_errors: bool = False) -> Iterator[Report]:
        """Yield the reports in the next bytes of standard output, or of standard error."""
        for raw in self._lines[is_errors].feed(data):
            line = without_colour(raw.decode(errors="replace")).strip()
            for entries, is_json in mappings_in(line):
                kind = "JSON" if is_json else "DICT"
                source = Source[f"{kind}_{'ERRORS' if is_errors else 'OUTPUT'}"]
                yield from self._from_mapping(source, entries, line)
            for name in self._wanted:
                is_open = name not in self._sources and name not in self._faults
                if is_open and self._mentions[name].search(line):
                    example = f'{{"{self._steps}": 2048, "{name}": 21.5}}'
                    self._faults[name] = (
                        f"{self._shown(line)} has no JSON object or Python dict with that key on "
                        f"one line, such as {example}"
                    )

    def _from_mapping(self, source: Source, entries: dict[str, Any], line: str) -> Iterator[Report]:
        values = {name: value for name, value in entries.items() if isinstance(value, float)}
        steps = values.pop(self._steps, -1.0)
        for name in (name for name in self._wanted if entries.get(name) is not None):
            if name not in values and name != self._steps:
                found = short_repr(self._mask.data(entries[name]))
                fault = f"'{name}' must be one number; found {found}"
                fault += "" if source is Source.JSON_OUTPUT else f" in {self._shown(line)}"
            elif name == self._score and not 0 <= steps < _MOST_STEPS:
                del values[name]
                fault = (
                    f"{self._shown(line)} has '{name}' and no count of steps under "
                    f"'{self._steps}'; script.steps names that key"
                )
            else:
                continue
            self._faults[name] = fault
            if name == self._score and source is Source.JSON_OUTPUT:
                self._faulty_json = self._faulty_json or fault
        yield from self._report(source, int(steps) if 0 <= steps < _MOST_STEPS else 0, values)

    def _shown(self, line: str) -> str:
        line = self._mask.text(line)
        return f"the line `{line[:200]}{'...' if line[200:] else ''}`"

    def from_wandb(
        self, call: str, steps: float | None, calls: int, values: dict[str, Any], new: list[str]
    ) -> Iterator[Report]:
        """Yield the report in a logging call that `startup/_packtune_wandb.py` has passed on."""
        source = Source.WANDB_LOG if call == "wandb.log" else Source.WANDB_SUMMARY
        if len(self.seen) < _MOST_NAMES:
            self.seen |= dict.fromkeys(new)
        for name in (name for name, value in values.items() if isinstance(value, str)):
            self._faults[name] = f"'{name}' must be one number; {call} got a {values[name]}"
        numbers = {name: value for name, value in values.items() if isinstance(value, float)}
        given = int(steps) if steps is not None and 0 <= steps < _MOST_STEPS else None
        yield from self._report(source, calls if given is None else given, numbers)
        if self._score in numbers and self._sources[self._score] is source:
            self.has_steps = given is not None

    def from_files(self, is_last: bool) -> Iterator[Report]:
        """Yield the reports in new TensorBoard events.

        It also raises BadReport for an earlier faulty JSON line, once no other source can give the
        score.
        """
        for _, steps, values, _ in self._events.read(is_last):
            yield from self._report(Source.TENSORBOARD, steps, values)
        source = self._sources.get(self._score)
        has_others = self._events or self.uses_wandb or source
        if self._faulty_json and (source is Source.JSON_OUTPUT or not has_others):
            raise BadReport(self._faulty_json)

    def never_reported(self, name: str) -> str:
        """The error message for a name that never came, with those that the script did write."""
        seen = sorted(self.seen.keys() - {name})
        parts = [f"the command never reported '{name}'", *filter(None, [self._faults.get(name)])]
        if seen:
            parts.append("it wrote " + ", ".join(seen[:_MOST_LISTED]))
            parts[-1] += ", ..." if seen[_MOST_LISTED:] else ""
            parts += filter(None, [close_name(name, seen, cutoff=0.6)])
        elif not parts[1:]:
            parts.append(
                "it wrote no TensorBoard scalar under its working folder, and no JSON line, and "
                "did not call wandb.log"
            )
        return "; ".join(parts)


def _mention_of(name: str) -> re.Pattern[str]:
    """A pattern for a name followed by a number. Tables print only what follows its last slash."""
    word = re.escape(name.rpartition("/")[2] or name)
    return re.compile(rf"(?<!\w){word}(?!\w)[^\n\d]{{0,40}}\d", re.IGNORECASE)
