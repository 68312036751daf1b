"""Shows a sweep's progress in a notebook: one bar that updates in place, and needs no widget."""

import html
import sys
import uuid
from collections.abc import Iterable, Mapping
from typing import Any, TextIO

from packtune.analysis.display import printable
from packtune.cli.progress import BoardProgress
from packtune.search_spaces.configs import Run
from packtune.search_spaces.schema.spec import Spec
from packtune.secret_values import Mask
from packtune.store.runs.records import RunRecord

_REDRAW_SECONDS = 1.0
_INTERRUPTED = "KeyboardInterrupt: the sweep has stopped. Run the cell again to resume it."


class NotebookProgress(BoardProgress):
    """The `ProgressDisplay` of `packtune.run` in a notebook."""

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
        return _REDRAW_SECONDS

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
