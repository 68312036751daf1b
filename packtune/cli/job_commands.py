"""The commands for a sweep that runs elsewhere, as a job: `submit`, `status`, `logs` and `stop`."""

import functools
import shlex
import sys
from typing import Annotated, TextIO

import typer

from packtune.analysis.display import printable
from packtune.cli.options import (
    AcceptCodeChange,
    Overrides,
    RetryFailed,
    SimulateGpus,
    SpecFile,
    Trust,
    note,
)

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The id that submit printed.")]
JobsAddress = Annotated[
    str, typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The Ray Jobs server.")
]


def _show_output(text: str, file: TextIO | None = None) -> None:
    print(printable(text, keep="\n"), end="", file=file, flush=True)


def submit(
    spec: SpecFile,
    address: JobsAddress,
    out: Annotated[
        str,
        typer.Option(
            metavar="DIR",
            help="The sweep folder: a path that all nodes share, or a URI such as s3://bucket/dir.",
        ),
    ],
    overrides: Overrides = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Show the job's output, and exit with its status.")
    ] = False,
    pip: Annotated[
        list[str] | None, typer.Option(help="A requirement to install for the job.")
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME[=VALUE]",
            help="An environment variable for the job. NAME alone passes its value in this shell.",
        ),
    ] = None,
    simulate_gpus: SimulateGpus = 0,
    retry_failed: RetryFailed = False,
    accept_code_change: AcceptCodeChange = False,
    trust: Trust = False,
) -> None:
    """Run a sweep as a Ray Job, which goes on without this machine. Prints the job's id."""
    from packtune.cluster.connection import RayOptions
    from packtune.cluster.launchers.ray_jobs import JobsClient, check_destination, job_variables
    from packtune.sweeps.preparation.preparing import prepare

    prepared, variables = prepare(spec, overrides or ()), job_variables(env or ())
    check_destination(out)
    simulated = RayOptions(simulate_gpus=simulate_gpus).simulate_gpus
    options = {"out": out, "simulate_gpus": simulated, "retry_failed": retry_failed}
    options |= {"accept_code_change": accept_code_change, "trust": trust}
    client = JobsClient(address)
    job = client.submit(prepared.spec, options, pip or (), variables, note)
    print(job, flush=True)
    if wait:
        try:
            client.follow(job, functools.partial(_show_output, file=sys.stderr))
        except KeyboardInterrupt:
            command = shlex.join(["packtune", "stop", job, "--address", address])
            print(f"The job goes on. To stop it:\n  {command}", file=sys.stderr)
            raise typer.Exit(130) from None
        raise typer.Exit(client.exit_status(job))


def status(job: JobId, address: JobsAddress) -> None:
    """Show a job's progress and its best config so far.

    Also shows what its queued trials are waiting for.
    """
    from packtune.cluster.launchers.ray_jobs import JobsClient

    print(printable(JobsClient(address).status(job), keep="\n"))


def logs(
    job: JobId,
    address: JobsAddress,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep printing until the job ends.")
    ] = False,
) -> None:
    """Print a job's output."""
    from packtune.cluster.launchers.ray_jobs import JobsClient

    client = JobsClient(address)
    if follow:
        client.follow(job, _show_output)
    else:
        _show_output(client.logs(job))


def stop(job: JobId, address: JobsAddress) -> None:
    """Stop a job cleanly. Submitting the same sweep again resumes it."""
    from packtune.cluster.launchers.ray_jobs import JobsClient

    JobsClient(address).stop(job)


COMMANDS = (submit, status, logs, stop)
