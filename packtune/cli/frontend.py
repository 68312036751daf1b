"""Connects the driver to the terminal and to the experiment trackers."""

from packtune.cli.progress import Progress
from packtune.interop.trackers import publish
from packtune.sweeps.launch import Frontend

TERMINAL = Frontend(Progress, publish)
