"""`TERMINAL` gives the driver its progress display, for a terminal or notebook, and trackers."""

import html
import sys
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TextIO

from rich.console import Console
from rich.text import Text

from packtune.analysis.display import printable
from packtune.cli.board import PLAIN_SECONDS, Board, RunState, live_display, picture
from packtune.interop.trackers.processes import sending_to_trackers
from packtune.output import notebook_shell
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import Mask
from packtune.store.runs.records import RunRecord
from packtune.sweeps.launch import Frontend, ProgressDisplay
from packtune.worker.jobs import Job

TERMINAL_SECONDS, _NOTEBOOK_SECONDS = 0.5, 1.0
_INTERRUPTED = "KeyboardInterrupt: the sweep has stopped. Run the cell again to resume it."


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
    """The `ProgressDisplay` outside a notebook: a live board on a terminal, else plain lines."""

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


class NotebookProgress(BoardProgress):
    """The `ProgressDisplay` in a notebook: one bar that updates in place, and needs no widget."""

    def __init__(self, screen: TextIO, spec: Spec, shell: Any) -> None:
        super().__init__(spec)
        self._screen, self._publisher = screen, shell.display_pub
        self._has_time_budget = bool(spec.search.seconds)
        self._display_id, self._is_shown = uuid.uuid4().hex, False
        # What is shown is saved in the notebook's file.
        self._mask = Mask.of(spec.written())
        self._callers_error = sys.exception()

    def say(self, message: str) -> None:
        print(printable(self._mask.text(message)), file=self._screen, flush=True)

    def recall(self, runs: Iterable[Run], records: Mapping[str, RunRecord], planned: int) -> None:
        super().recall(runs, records, planned)
        self._draw(["starting"])

    def _draw(self, lines: list[str]) -> float:
        # Under a time budget, the runs so far do not tell how much is left.
        self._publish(None if self._has_time_budget else self._board.share_done(), lines)
        return _NOTEBOOK_SECONDS

    def _publish(self, share_done: float | None, lines: list[str]) -> None:
        lines = list(map(self._mask.text, [*lines, *self._board.failures().values()]))
        value = "" if share_done is None else f' value="{share_done:.3f}"'
        # These classes keep MathJax from reading a user's dollar signs as maths.
        markup = (
            '<div class="tex2jax_ignore mathjax_ignore">'
            f'<progress{value} style="display: block; width: min(40em, 100%)"></progress>'
            f"{'<br>'.join(map(html.escape, lines))}</div>"
        )
        self._publisher.publish(
            {"text/html": markup, "text/plain": "\n".join(lines)},
            transient={"display_id": self._display_id},
            update=self._is_shown,
        )
        self._is_shown = True

    def close(self) -> None:
        """Leave the final counts on screen. They name no leader, since the `Sweep` shows that."""
        board, error = self._board, sys.exception()
        error = None if error is self._callers_error else error
        if isinstance(error, KeyboardInterrupt):
            # IPython shows these lines in place of a traceback through the driver.
            vars(error)["_render_traceback_"] = lambda: [_INTERRUPTED]
        unfinished = [run for run in board.runs.values() if run.status == "running"]
        for run in unfinished:
            run.status = "unfinished"
        if self._is_shown:
            line = self._status_line(board.progress() if board.runs else None, board.outlook())
            self._publish(board.share_done() if error or unfinished else 1, [line])


def _open_progress(screen: TextIO, spec: Spec) -> ProgressDisplay:
    shell = notebook_shell()
    return NotebookProgress(screen, spec, shell) if shell else Progress(screen, spec)


TERMINAL = Frontend(_open_progress, sending_to_trackers)
