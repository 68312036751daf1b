"""`packtune watch`: follows a sweep from its folder alone, and changes nothing there."""

import contextlib
import shlex
import time

from rich.console import Console, Group

from packtune.analysis.display import printable
from packtune.cli.board import PLAIN_SECONDS, Board, RunState, live_display, picture
from packtune.cluster.launchers.base import QUEUE_SECONDS
from packtune.cluster.launchers.registry import job_on
from packtune.store.files.layout import MANIFEST
from packtune.store.files.locking import has_live_driver
from packtune.store.files.storage import Location
from packtune.store.folder import Folder
from packtune.store.following import RecordFollower

# A trial writes its records no more often.
_LOOK_SECONDS = 2.0


class Watcher:
    """Keeps a `Board` up to date from a sweep folder. `is_live` says if a driver is running.

    While none is, `job` is a submitted job that waits for its turn on the folder.
    """

    def __init__(self, folder: Folder, console: Console) -> None:
        self._folder, self._console = folder, console
        self._manifest = self._folder.require_manifest()
        self._board = Board(self._manifest.read_spec())
        self._follower = RecordFollower(self._folder)
        self.is_live = True
        self.job: str | None = None

    def look(self) -> Group:
        """Read the records that have changed, and return the picture to print."""
        # Asked first, so that the last picture has all that the driver wrote.
        self.is_live, board = has_live_driver(self._folder.storage), self._board
        if not self.is_live:
            self._manifest = self._folder.require_manifest()
            self.job = None if self._manifest.complete else job_on(self._folder.location)
        for record in self._follower.changed():
            board.runs[record.key] = state = RunState.of(record)
            settings = {"algorithm": record.algorithm} | record.params | record.choices
            board.settings[record.config_id] = settings
            if record.status == "running" and record.ended:
                state.status = "waiting"  # At a rung.
        board.runs = {key: run for key, run in board.runs.items() if key in self._follower.keys}
        board.planned = self._manifest.planned_runs
        for run in board.runs.values() if not self.is_live else ():
            run.status = run.status if run.has_ended else "unfinished"
        to_come = 0 if self._manifest.complete else board.total - len(board.runs)
        counts = board.progress() + (f"; {to_come:,} to come" if to_come else "")
        summary = "; ".join(filter(None, [counts, board.outlook(), board.leader()]))
        lines = [summary] if self.is_live else [summary, self._last_word()]
        return picture(board, self._console, *lines)

    def _last_word(self) -> str:
        if self.job:
            return _waits(self.job)
        if not self._manifest.complete:
            return "No driver is at work on this sweep. To resume it, run or submit it again."
        command = shlex.join(["packtune", "report", self._folder.location])
        return printable(f"The sweep has ended. For its ranking: {command}")


def _waits(job: str) -> str:
    return f"{job} has this sweep, and its driver is not at work yet. See `packtune status {job}`."


def watch(location: Location, once: bool) -> None:
    """Show a sweep's progress until its driver ends. Reading takes at most a tenth of the time."""
    console = Console(soft_wrap=True)
    storage = (folder := Folder(location)).storage
    if not storage.exists(MANIFEST) and (job := job_on(storage.location)):
        console.print(_waits(job))
        if once:
            return
        while not storage.exists(MANIFEST) and job_on(storage.location):
            time.sleep(QUEUE_SECONDS)
    watcher, live, printed = Watcher(folder, console), live_display(console), -PLAIN_SECONDS
    with live or contextlib.nullcontext():
        while True:
            began, shown = time.monotonic(), watcher.look()
            if once or not (watcher.is_live or watcher.job):
                break
            if live:
                live.update(shown, refresh=True)
            elif began >= printed + PLAIN_SECONDS:
                console.print(shown, "", sep="\n")
                printed = began
            pause = _LOOK_SECONDS if watcher.is_live else QUEUE_SECONDS
            time.sleep(max(pause, 9 * (time.monotonic() - began)))
    console.print(shown)
