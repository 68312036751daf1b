"""The commands for a sweep that runs elsewhere, as a job: `submit`, `status`, `logs` and `stop`."""

import functools
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TextIO

import typer
from typer.core import TyperCommand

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

if TYPE_CHECKING:
    from packtune.cluster.launchers.base import Launcher

JobId = Annotated[str, typer.Argument(metavar="JOB", help="The id that submit printed.")]
JobsAddress = Annotated[
    str | None,
    typer.Option(metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The Ray Jobs server."),
]


class _SubmitCommand(TyperCommand):
    """Takes `--NAME` and that launcher's own flags off the command line, into `ctx.meta`.

    They are not declared as options, since `packtune --help` would then import every launcher.
    """

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        from packtune.cluster.launchers.registry import DEFAULT_LAUNCHER, LAUNCHERS

        usages = (f"--{name}: {each.usage}" for name, each in LAUNCHERS.items())
        self.epilog = "\n\n".join(usages) or None
        end = args.index("--") if "--" in args else len(args)
        name = next((name for name in LAUNCHERS if f"--{name}" in args[:end]), None)
        launcher = LAUNCHERS[name] if name else DEFAULT_LAUNCHER
        ctx.meta.update(launcher=launcher, flags=[f for f in launcher.flags if f in args[:end]])
        if name:
            ctx.meta["arguments"], own = args[end + 1 :], (f"--{name}", *launcher.flags)
            args = [each for each in args[:end] if each not in own]
        return super().parse_args(ctx, args)


def _launcher(ctx: typer.Context, job: str = "", **options: str | None) -> "Launcher":
    """The launcher that `submit` was asked for, or that a job belongs to."""
    from packtune.cluster.launchers.registry import launcher_of

    launcher: type[Launcher] = ctx.meta.get("launcher") or launcher_of(job)
    for name, value in options.items():
        if value is None and name in launcher.required:
            ctx.fail(f"Missing option '--{name}'.")
    return launcher(options["address"] or "")


def _show_output(text: str, file: TextIO | None = None) -> None:
    print(printable(text, keep="\n"), end="", file=file, flush=True)


def submit(
    ctx: typer.Context,
    spec: SpecFile,
    address: JobsAddress = None,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR",
            help="The sweep folder: a path that all nodes share, or a URI such as s3://bucket/dir. "
            "Under Slurm the default is results/ and the file's name.",
        ),
    ] = None,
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
    """Run a sweep as a Ray Job or a Slurm job, which goes on by itself. Prints the job's id."""
    from packtune.cluster.connection import RayOptions
    from packtune.cluster.launchers.base import Submission, job_variables
    from packtune.sweeps.preparation.preparing import prepare

    launcher = _launcher(ctx, address=address, out=out)
    prepared = prepare(spec, overrides or (), may_have_folder=True)
    submission = Submission(
        prepared.spec,
        prepared.plan,
        str(Path("results", Path(spec).stem).absolute()) if out is None else out,
        run_options={
            "simulate_gpus": RayOptions(simulate_gpus=simulate_gpus).simulate_gpus,
            "retry_failed": retry_failed,
            "accept_code_change": accept_code_change,
            "trust": trust,
        },
        pip=pip or (),
        variables=job_variables(env or ()),
        flags=ctx.meta["flags"],
        arguments=ctx.meta.get("arguments", ()),
    )
    if (job := launcher.submit(submission, note)) is None:
        return
    print(job, flush=True)
    if wait:
        try:
            launcher.follow(job, functools.partial(_show_output, file=sys.stderr))
        except KeyboardInterrupt:
            option = ["--address", address] if address else []
            command = shlex.join(["packtune", "stop", job, *option])
            print(f"The job goes on. To stop it:\n  {command}", file=sys.stderr)
            raise typer.Exit(130) from None
        raise typer.Exit(launcher.exit_status(job))


def status(ctx: typer.Context, job: JobId, address: JobsAddress = None) -> None:
    """Show a job's progress and its best config so far.

    Also shows what its queued trials are waiting for.
    """
    print(printable(_launcher(ctx, job, address=address).status(job), keep="\n"))


def logs(
    ctx: typer.Context,
    job: JobId,
    address: JobsAddress = None,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep printing until the job ends.")
    ] = False,
) -> None:
    """Print a job's output."""
    if follow:
        _launcher(ctx, job, address=address).follow(job, _show_output)
    else:
        _show_output(_launcher(ctx, job, address=address).logs(job))


def stop(ctx: typer.Context, job: JobId, address: JobsAddress = None) -> None:
    """Stop a job cleanly. Submitting the same sweep again resumes it."""
    _launcher(ctx, job, address=address).stop(job)


def add_to(app: typer.Typer) -> None:
    app.command(cls=_SubmitCommand)(submit)
    for command in (status, logs, stop):
        app.command()(command)
