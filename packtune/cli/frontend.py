"""Connects the driver to the terminal and to the experiment trackers."""

from packtune.cli.progress import Progress
from packtune.interop.trackers.processes import sending_to_trackers
from packtune.sweeps.launch import Frontend

TERMINAL = Frontend(Progress, sending_to_trackers)
