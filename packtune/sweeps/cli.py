"""The `packtune` command. Each command imports what it needs, so `--help` answers at once."""

import json
import shlex
import sys
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import packtune
from packtune.analysis.display import printable
from packtune.errors import BadInput, SweepError

if TYPE_CHECKING:
    from packtune.analysis.verdicts import Verdict

app = typer.Typer(
    help="Fast, reproducible reinforcement-learning sweeps on Ray Tune.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, in YAML or JSON.")]
SweepFolder = Annotated[str, typer.Argument(metavar="DIR", help="A sweep folder.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a key, as in lr=1e-3 or stop.steps=1e5."
    ),
]
Cpus = Annotated[int | None, typer.Option(help="Logical CPUs. Default: this machine's.")]
SimulateGpus = Annotated[
    int, typer.Option(help="Logical GPUs: Ray reserves them, and the CPU does the arithmetic.")
]
Address = Annotated[str | None, typer.Option(help="Use the running Ray cluster at HOST:PORT.")]


class Format(StrEnum):
    table = "table"
    csv = "csv"
    json = "json"


class Frame(StrEnum):
    configs = "configs"
    runs = "runs"
    history = "history"


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"packtune {packtune.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show it.")
    ] = False,
) -> None:
    """Exit status: 0 all is well, 1 a check or a run failed, 2 bad input, 130 interrupted."""


@app.command()
def plan(
    spec: SpecFile,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(help="GPUs of each described node.")] = None,
    cpus: Cpus = None,
    nodes: Annotated[int | None, typer.Option(help="How many such nodes.")] = None,
    memory: Annotated[str | None, typer.Option(help="Host memory of each, as in 64GiB.")] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(help="Memory of a card. Default: 16GiB.")
    ] = None,
    node: Annotated[
        list[str] | None,
        typer.Option(help="A kind of node, as in cpus=16,gpus=4,gpu_memory=80GiB,count=2."),
    ] = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show runs, trials and what limits them, here or on a described cluster. Trains nothing."""
    import contextlib

    from packtune.resources.nodes import describe_nodes, this_machine
    from packtune.sweeps.cluster import Cluster, Where
    from packtune.sweeps.plan_view import plan_data, plan_lines
    from packtune.sweeps.preparation import prepare

    where, descriptions = Where(cpus, simulate_gpus, address), list(node or [])
    facts = {"gpus": gpus, "count": nodes, "memory": memory, "gpu_memory": gpu_memory}
    if given := [f"{key}={value}" for key, value in facts.items() if value is not None]:
        descriptions.insert(0, ",".join([f"cpus={cpus or this_machine().cpus}", *given]))
    if descriptions and (simulate_gpus or address):
        raise BadInput("describe a cluster, or pass --simulate-gpus or --address; not both")
    described, prepared = describe_nodes(descriptions), prepare(spec, overrides or ())
    with contextlib.ExitStack() as lifetime:
        planned = prepared.plan(described or Cluster(where, lifetime).nodes())
    if as_json:
        print(json.dumps(plan_data(prepared, *planned), indent=2))
    else:
        print(printable("\n".join(plan_lines(prepared, *planned)), keep="\n"))


@app.command()
def run(
    spec: SpecFile,
    out: Annotated[str, typer.Option(metavar="DIR", help="The sweep folder.")],
    overrides: Overrides = None,
    cpus: Cpus = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
    retry_failed: Annotated[
        bool, typer.Option("--retry-failed", help="Also train again the runs that failed.")
    ] = False,
) -> None:
    """Run, resume or extend a sweep; then print the ranking and the checks."""
    from packtune.sweeps.cluster import Where
    from packtune.sweeps.driver import run_sweep
    from packtune.sweeps.preparation import prepare

    where = Where(cpus, simulate_gpus, address)
    try:
        run_sweep(prepare(spec, overrides or ()), out, where, retry_failed)
    except KeyboardInterrupt:
        command = shlex.join(["packtune", *sys.argv[1:]])
        print(f"Stopped. To resume:\n  {printable(command)}", file=sys.stderr)
        raise typer.Exit(130) from None

    from packtune.analysis.checks import check
    from packtune.analysis.reports import terminal_report
    from packtune.analysis.sweep import load

    sweep = load(out)
    verdicts = check(sweep)
    print(terminal_report(sweep, verdicts))
    _exit_by(verdicts)


@app.command()
def check(folder: SweepFolder) -> None:
    """Judge a stored sweep against its checks."""
    from packtune.analysis import checks
    from packtune.analysis.sweep import load

    verdicts = checks.check(load(folder))
    print("\n".join(map(str, verdicts)))
    _exit_by(verdicts)


@app.command()
def verify(
    folder: SweepFolder,
    runs: Annotated[
        list[str] | None, typer.Option("--run", metavar="RUN_ID", help="Only this run.")
    ] = None,
    code: Annotated[
        Path | None, typer.Option(help="The folder of the spec's env file, if it has moved.")
    ] = None,
    cpus: Cpus = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
) -> None:
    """Train stored runs again in new processes, and compare them bit for bit."""
    from packtune.sweeps.cluster import Where
    from packtune.sweeps.verification import verify_sweep

    where = Where(cpus, simulate_gpus, address)
    verdict = verify_sweep(folder, where, runs or (), code and code.absolute())
    print(verdict)
    _exit_by([verdict])


@app.command()
def report(
    folder: SweepFolder,
    format: Annotated[
        Format, typer.Option(help="JSON holds both configs and runs.")
    ] = Format.table,
    frame: Annotated[Frame, typer.Option(help="What a CSV file holds.")] = Frame.configs,
    output: Annotated[Path | None, typer.Option(help="Write here, not to standard output.")] = None,
) -> None:
    """Report on a sweep, also while it runs."""
    from packtune.analysis.reports import render
    from packtune.analysis.storage import Storage
    from packtune.analysis.sweep import load

    content = render(load(folder), format.value, frame.value)
    if output:
        try:
            Storage(output.parent).write(output.name, content)
        except SweepError as error:
            raise BadInput(str(error)) from None
    else:
        sys.stdout.buffer.write(content)


def _exit_by(verdicts: "list[Verdict]") -> None:
    raise typer.Exit(0 if all(verdict.passed for verdict in verdicts) else 1)


def main() -> None:
    try:
        app(prog_name="packtune")
    except (BadInput, SweepError) as error:
        print(printable(str(error), keep="\n"), file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
