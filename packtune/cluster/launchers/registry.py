"""Lists the launchers, and finds the one that a job belongs to."""

from packtune.cluster.launchers.base import Launcher
from packtune.cluster.launchers.ray_jobs import RayJobs
from packtune.cluster.launchers.slurm import Slurm

DEFAULT_LAUNCHER = RayJobs
LAUNCHERS: dict[str, type[Launcher]] = {"slurm": Slurm}
"""The other launchers, by the NAME in `packtune submit --NAME`."""


def launcher_of(job: str) -> type[Launcher]:
    return LAUNCHERS.get(job.partition("-")[0], DEFAULT_LAUNCHER)


def job_on(out: str) -> str | None:
    """A submitted job that works on this sweep folder or waits to, where its launcher knows."""
    return next(filter(None, (each.job_on(out) for each in LAUNCHERS.values())), None)
