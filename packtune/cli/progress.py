"""Shows a sweep's progress: a live table on a terminal, and a periodic plain line elsewhere."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from packtune.analysis.display import cell, printable, table_of
from packtune.search_spaces.configs import Config, Run
from packtune.search_spaces.spec import Spec
from packtune.store.records import RunRecord
from packtune.worker.jobs import Job

_ROWS = 12
_TERMINAL_SECONDS, _PLAIN_SECONDS = 0.5, 10.0


class Progress:
    """The `ProgressDisplay` of the command line and of `packtune.run`."""

    def __init__(self, screen: TextIO, spec: Spec) -> None:
        self._console, self._searched = Console(file=screen, soft_wrap=True), spec.searched
        is_by_score = spec.objective in ("score", "steps_to_target") and not spec.envs[1:]
        is_ranking = is_by_score and spec.search.direction != "min"
        self._leader = "best so far" if is_ranking else "highest training score so far"
        self._configs: dict[str, Config] = {}
        self._runs: dict[str, dict[str, Any]] = {}
        self._began = self._due = time.monotonic()
        self._live: Live | None = None
        if screen.isatty() and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )

    def say(self, message: str) -> None:
        self._console.print(Text(printable(message)))

    def expect(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            self._configs[job.run.key] = job.run.config
            state = self._runs.setdefault(job.run.key, {"steps": 0, "score": None})
            state["status"] = "waiting"

    def recall(self, runs: Iterable[Run], records: Mapping[str, RunRecord]) -> None:
        for run in runs:
            if record := records.get(run.key):
                self._configs[run.key] = run.config
                self._runs[run.key] = {n: getattr(record, n) for n in ("status", "steps", "score")}

    def update(self, runs: Mapping[str, Mapping[str, Any]]) -> None:
        for key, state in runs.items():
            self._runs[key].update(state)

    def show(self, trials: int, waits: Callable[[], list[str]]) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        counts = Counter(state["status"] for state in self._runs.values())
        steps = sum(state["steps"] for state in self._runs.values())
        rows = self._rows()
        summary = (
            f"[{now - self._began:4.0f} s] runs: {', '.join(f'{n} {s}' for s, n in counts.items())}"
            f"; trials at once: {trials}; steps: {steps:,}"
        )
        if rows and rows[0][-1] is not None:
            values = zip(self._searched, rows[0][1:], strict=False)
            settings = "".join(f", {name} {cell(value)}" for name, value in values)
            summary += (
                f"; {self._leader}: {rows[0][0]}{printable(settings)}, score {rows[0][-1]:.5g}"
            )
        lines = [Text(line) for line in (summary, *waits())]
        if self._live:
            self._live.start()
            self._live.update(Group(self._table(rows), *lines), refresh=True)
        else:
            self._console.print(*lines, sep="\n")
        pause = _TERMINAL_SECONDS if self._live else _PLAIN_SECONDS
        # Drawing may take at most a twentieth of the driver's time.
        self._due = now + max(pause, 20 * (time.monotonic() - now))

    def _rows(self) -> list[list[Any]]:
        """A table row for each config, with the best mean score first."""
        by_config: dict[str, list[str]] = {}
        for key, config in self._configs.items():
            by_config.setdefault(config.config_id, []).append(key)
        rows: list[list[Any]] = []
        for keys in by_config.values():
            states, config = [self._runs[key] for key in keys], self._configs[keys[0]]
            scores = [state["score"] for state in states if state["score"] is not None]
            ended = sum(state["status"] not in ("waiting", "running") for state in states)
            mean = sum(scores) / len(scores) if scores else None
            searched = list(map(config.as_dict().get, self._searched))
            steps = sum(state["steps"] for state in states)
            rows.append([config.config_id, *searched, f"{ended}/{len(keys)}", steps, mean])
        rows.sort(key=lambda row: (row[-1] is None, -(row[-1] or 0)))
        return rows

    def _table(self, rows: list[list[Any]]) -> Any:
        header = ["config", *self._searched, "runs ended", "steps", "mean score"]
        return table_of(header, [[cell(value) for value in row] for row in rows[:_ROWS]])

    def close(self) -> None:
        if self._live:
            self._live.stop()
