"""Lists the launchers, and finds the one that a job belongs to."""

from packtune.cluster.launchers.base import Launcher
from packtune.cluster.launchers.ray_jobs import RayJobs

DEFAULT_LAUNCHER = RayJobs
LAUNCHERS: dict[str, type[Launcher]] = {}
"""The other launchers, by the NAME in `packtune submit --NAME`."""


def launcher_of(job: str) -> type[Launcher]:
    return LAUNCHERS.get(job.partition("-")[0], DEFAULT_LAUNCHER)
