"""What `run` and `watch` show of a sweep under way: progress, time left, leaders and failures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from packtune.analysis.display import cell, plural, printable, table_of
from packtune.analysis.measures import BROKEN
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.records import RunRecord

PLAIN_SECONDS = 10.0
"""The time between two progress lines, where they cannot be redrawn in place."""
_ROWS, _FAILURES, _CURVE_WIDTH, _KEPT_POINTS = 12, 5, 16, 64
# About one run in four of `method: auto` is a further seed of a leader.
_WITH_REPEATS = 4 / 3
_BARS, _PLAIN_BARS = "▁▂▃▄▅▆▇█", "_.-=+*#@"


@dataclass
class RunState:
    """What the board knows of one run. `curve` holds a sample of its (steps, score) points."""

    config_id: str
    is_rerun: bool = False
    status: str = "waiting"
    steps: int = 0
    iterations: int = 0
    seconds: float = 0.0
    score: float | None = None
    error: str | None = None
    curve: list[tuple[int, float]] = field(default_factory=list)

    @classmethod
    def of(cls, record: RunRecord) -> "RunState":
        state, history = cls(record.config_id, record.rerun > 0), record.history
        points = zip(history.get("steps", ()), history.get("score", ()), strict=True)
        state.curve = [point for point in points if point[1] is not None]
        state.update({name: getattr(record, name) for name in RunRecord.PROGRESS})
        return state

    def update(self, facts: Mapping[str, Any]) -> None:
        vars(self).update(facts)
        curve = [point for point in self.curve if point[0] < self.steps]
        curve = curve[:: len(curve) // _KEPT_POINTS + 1]
        self.curve = curve if self.score is None else [*curve, (self.steps, self.score)]

    @property
    def has_ended(self) -> bool:
        return self.status not in ("waiting", "running", "unfinished")


class Board:
    """The state of a running sweep, from which progress lines and the live table are made.

    `runs` are by key, and `settings` by config id. `planned` counts the search's own runs.
    """

    def __init__(self, spec: Spec) -> None:
        self._spec, self.planned = spec, 0
        self.runs: dict[str, RunState] = {}
        self.settings: dict[str, Mapping[str, Any]] = {}
        is_by_score = spec.objective == "score" and not spec.envs[1:]
        self._sign = 1 if spec.objective == "score" and spec.search.directions[0] == "min" else -1
        self._leader = "best so far" if is_by_score else "highest training score so far"
        if is_by_score and spec.search.pools_results:
            # One seed may be lucky, so the report ranks by a model, and may name another.
            self._leader = f"{'lowest' if self._sign > 0 else 'highest'} score so far"

    @property
    def total(self) -> int:
        """How many runs the whole sweep will have, with held-out seeds and reruns."""
        spec, checks, searched = self._spec, self._spec.checks, self._searched_runs
        finalists = checks.finalists + spec.search.pools_results  # Its baseline is confirmed too.
        finalists = min(finalists, searched // spec.runs_of_a_config)
        originals = searched + finalists * checks.confirm_seeds * len(spec.envs)
        return max(originals * (1 + checks.reruns), len(self.runs))

    @property
    def _searched_runs(self) -> int:
        """The search's own runs. One that picks its runs as it goes has only an estimate."""
        spec, search = self._spec, self._spec.search
        if not search.pools_results:
            return self.planned
        counts = [self.planned * (_WITH_REPEATS if spec.seeds[1:] else 1)] if search.samples else []
        if (steps := search.model_dump().get("steps")) and spec.stop.steps:
            saved = sum(1 - r.steps / spec.stop.steps for r in self.runs.values() if _was_cut(r))
            counts.append(steps / spec.stop.steps + saved)
        return int(min(counts, default=self.planned))

    def _part_done(self, run: RunState) -> float:
        stop = self._spec.stop
        used = (
            (stop.steps, run.steps),
            (stop.iterations, run.iterations),
            (stop.seconds, run.seconds),
        )
        parts = (min(amount / budget, 1) for budget, amount in used if budget)
        return 1.0 if run.has_ended else max(parts, default=0.0)

    def share_done(self) -> float:
        return sum(map(self._part_done, self.runs.values())) / (self.total or 1)

    def seconds_left(self) -> float | None:
        """Estimate the time left from the speed so far. None if it cannot be told."""
        begun = [(run, self._part_done(run)) for run in self.runs.values() if run.seconds]
        done = sum(part for _, part in begun)
        running = [run for run in self.runs.values() if run.status == "running"]
        if not done or not running or self._spec.search.seconds:
            return None
        whole = sum(run.seconds for run, part in begun if part) / done
        left = [
            whole * (1 - part) if (part := self._part_done(run)) else max(whole - run.seconds, 0)
            for run in running
        ]
        waiting = self.total - len(running) - sum(run.has_ended for run in self.runs.values())
        return max((sum(left) + whole * waiting) / len(running), *left)

    def progress(self) -> str:
        counts = Counter(run.status for run in self.runs.values())
        return f"runs: {', '.join(f'{count} {status}' for status, count in counts.items())}"

    def outlook(self) -> str:
        """The line with the steps so far and, if known, the share done and the time left."""
        line = f"steps: {sum(run.steps for run in self.runs.values()):,}"
        if (left := self.seconds_left()) is None:
            return line
        return f"{line}; {self.share_done():.0%} done, about {duration(left)} left"

    def _leaders(self) -> list[tuple[str, float | None, list[RunState]]]:
        """Each config with its mean score and its runs, the best first."""
        by_config: dict[str, list[RunState]] = {}
        for run in self.runs.values():
            by_config.setdefault(run.config_id, []).append(run)
        rows = []
        for config_id, runs in by_config.items():
            # A further seed that has only begun would drag a finished config down.
            counted = [run for run in runs if not run.is_rerun]
            if any(run.status == "finished" for run in counted):
                counted = [run for run in counted if run.has_ended]
            scores = [run.score for run in counted if run.score is not None]
            rows.append((config_id, sum(scores) / len(scores) if scores else None, runs))
        return sorted(
            rows, key=lambda row: (row[1] is None, _has_broken(row[2]), self._sign * (row[1] or 0))
        )

    def _searched(self, config_id: str) -> dict[str, str]:
        return {name: cell(self.settings[config_id].get(name)) for name in self._spec.searched}

    def leader(self) -> str | None:
        config_id, score, _ = next(iter(self._leaders()), ("", None, []))
        if score is None:
            return None
        settings = "".join(f", {name} {text}" for name, text in self._searched(config_id).items())
        return printable(f"{self._leader}: {config_id}{settings}, score {score:.5g}")

    def table(self, has_unicode: bool, width: int) -> Table:
        """The leaders, with as many of their searched values as fit in the width."""
        leaders = self._leaders()[:_ROWS]
        curves = [[run.curve for run in runs if not run.is_rerun] for _, _, runs in leaders]
        lines = sparklines(curves, _BARS if has_unicode else _PLAIN_BARS)
        rows = [
            [
                config_id,
                *self._searched(config_id).values(),
                f"{sum(run.has_ended for run in runs)}/{len(runs)}",
                cell(sum(run.steps for run in runs)),
                cell(score),
                line,
            ]
            for (config_id, score, runs), line in zip(leaders, lines, strict=True)
        ]
        header = ["config", *self._spec.searched, "runs ended", "steps", "mean score", "curve"]
        for last in range(len(self._spec.searched), 1, -1):
            if sum(max(map(len, each)) + 2 for each in zip(header, *rows, strict=True)) > width + 2:
                header, *rows = (each[:last] + each[last + 1 :] for each in (header, *rows))
        return table_of(header, rows)

    def failures(self) -> dict[str, str]:
        """A line for each of the commonest causes of broken runs, keyed by the cause."""
        broken = (run for run in self.runs.values() if run.status in BROKEN)
        counts = Counter(f"{run.status}: {run.error}" for run in broken if run.error)
        return {
            cause: printable(f"{plural(count, 'run')} {cause}")
            for cause, count in counts.most_common(_FAILURES)
        }


def _was_cut(run: RunState) -> bool:
    return run.status in ("pruned", *BROKEN)


def _has_broken(runs: Sequence[RunState]) -> bool:
    return any(run.status in BROKEN and not run.is_rerun for run in runs)


def sparklines(configs: Sequence[Sequence[list[tuple[int, float]]]], bars: str) -> list[str]:
    """For each config, the mean of its runs' curves as text. All share one pair of axes."""
    last = max((curve[-1][0] for curves in configs for curve in curves if curve), default=0)
    edges = np.linspace(0, last, _CURVE_WIDTH + 1)
    means = []
    for curves in configs:
        total, count = np.zeros(_CURVE_WIDTH), np.zeros(_CURVE_WIDTH)
        for steps, scores in (np.array(curve).T for curve in curves if curve):
            is_reached = (edges[:-1] < steps[-1]) & (edges[1:] >= steps[0])
            total += np.interp(edges[1:], steps, scores) * is_reached
            count += is_reached
        means.append([t / n if n else None for t, n in zip(total, count, strict=True)])
    known = [each for row in means for each in row if each is not None]
    low, span = min(known, default=0), (max(known, default=0) - min(known, default=0)) or 1
    return [
        "".join(" " if x is None else bars[round((x - low) / span * (len(bars) - 1))] for x in row)
        for row in means
    ]


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def live_display(console: Console) -> Live | None:
    """A Rich display that redraws in place, or None if the console is no capable terminal."""
    if not console.file.isatty() or console.is_dumb_terminal:
        return None
    return Live(
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )


def picture(board: Board, console: Console, *lines: str) -> Group:
    table = board.table(console.encoding.startswith("utf"), console.width)
    texts = (
        Text(each, overflow="fold", no_wrap=False) for each in (*lines, *board.failures().values())
    )
    return Group(table, *texts)
