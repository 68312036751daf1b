"""`TERMINAL` gives the driver its progress display, for a terminal or notebook, and trackers."""

from typing import TextIO

from packtune.cli.notebook_progress import NotebookProgress
from packtune.cli.progress import Progress
from packtune.interop.trackers.processes import sending_to_trackers
from packtune.output import notebook_shell
from packtune.search_spaces.schema.spec import Spec
from packtune.sweeps.launch import Frontend, ProgressDisplay


def _open_progress(screen: TextIO, spec: Spec) -> ProgressDisplay:
    shell = notebook_shell()
    return NotebookProgress(screen, spec, shell) if shell else Progress(screen, spec)


TERMINAL = Frontend(_open_progress, sending_to_trackers)
