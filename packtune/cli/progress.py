"""Shows a sweep's progress: a live board on a terminal, and a periodic plain line elsewhere."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from packtune.analysis.display import printable
from packtune.cli.board import Board, RunState
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.records import RunRecord
from packtune.worker.jobs import Job

TERMINAL_SECONDS, PLAIN_SECONDS = 0.5, 10.0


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
    table = board.table(console.encoding.startswith("utf"))
    texts = (Text(each, overflow="fold") for each in (*lines, *board.failures().values()))
    return Group(table, *texts)


class BoardProgress(ABC):
    """The part of a `ProgressDisplay` that keeps a `Board` up to date, and paces its drawing."""

    def __init__(self, spec: Spec) -> None:
        self._board = Board(spec)
        self._began = self._due = time.monotonic()

    def _add(self, run: Run, state: RunState) -> RunState:
        if run.config.schedule or run.config.config_id not in self._board.settings:
            self._board.settings[run.config.config_id] = run.config.as_dict()
        return self._board.runs.setdefault(run.key, state)

    def expect(self, jobs: Iterable[Job]) -> None:
        for run in (job.run for job in jobs):
            self._add(run, RunState(run.config.config_id, run.rerun > 0)).status = "waiting"

    def recall(self, runs: Iterable[Run], records: Mapping[str, RunRecord], planned: int) -> None:
        self._board.planned = planned
        for run in runs:
            if record := records.get(run.key):
                self._add(run, RunState.of(record))

    def update(self, runs: Mapping[str, Mapping[str, Any]]) -> None:
        for key, facts in runs.items():
            self._board.runs[key].update(facts)

    def show(self, trials: int, waits: Callable[[], list[str]]) -> None:
        now, board = time.monotonic(), self._board
        if now < self._due:
            return
        parts = board.progress(), f"trials at once: {trials}", board.outlook(), board.leader()
        pause = self._draw([self._status_line(*parts), *waits()])
        # Drawing may take at most a twentieth of the driver's time.
        self._due = now + max(pause, 20 * (time.monotonic() - now))

    def _status_line(self, *parts: str | None) -> str:
        return f"[{time.monotonic() - self._began:4.0f} s] {'; '.join(filter(None, parts))}"

    @abstractmethod
    def _draw(self, lines: list[str]) -> float:
        """Draw the board with these lines. Returns the seconds until it should be drawn again."""


class Progress(BoardProgress):
    """The `ProgressDisplay` of the command line, and of `packtune.run` outside a notebook."""

    def __init__(self, screen: TextIO, spec: Spec) -> None:
        super().__init__(spec)
        self._console = Console(file=screen, soft_wrap=True)
        self._live = live_display(self._console)
        self._said: set[str] = set()

    def say(self, message: str) -> None:
        self._console.print(Text(printable(message)))

    def _draw(self, lines: list[str]) -> float:
        if self._live:
            self._live.start()
            self._live.update(picture(self._board, self._console, *lines), refresh=True)
            return TERMINAL_SECONDS
        new = {why: line for why, line in self._board.failures().items() if why not in self._said}
        self._said.update(new)
        self._console.print(*map(Text, [*new.values(), *lines]), sep="\n")
        return PLAIN_SECONDS

    def close(self) -> None:
        if self._live:
            self._live.stop()
