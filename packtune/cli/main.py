"""The `packtune` command. Each command imports what it needs, so `--help` answers at once."""

import contextlib
import json
import shlex
import sys
from collections.abc import Iterator
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import packtune
from packtune.analysis.display import printable
from packtune.cli import job_commands
from packtune.cli.options import (
    AcceptCodeChange,
    Address,
    Algorithm,
    Cpus,
    Env,
    MovedCode,
    Overrides,
    RetryFailed,
    SimulateGpus,
    SpecFile,
    SweepFolder,
    Trust,
    Wrappers,
    note,
)
from packtune.cli.outcome import exit_status, print_report, report_and_judge, status_of
from packtune.cluster.embedded.groundwork import head_start
from packtune.errors import BadInput, SweepError
from packtune.process_state import importing, interruptible

app = typer.Typer(
    help="Fast, reproducible reinforcement-learning sweeps on Ray Tune.",
    epilog="Exit status: 0 all is well, 1 a check or a run failed, 2 bad input, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"token_normalize_func": str.lower},
)


_ROWS_OF_TUNE = 6
Format = StrEnum("Format", "table csv json markdown parquet html svg pdf png")
ComparisonFormat = StrEnum("ComparisonFormat", "table markdown latex csv svg pdf png")
Direction = StrEnum("Direction", "max min")
Output = Annotated[Path | None, typer.Option(help="Write here, not to standard output.")]
Across = StrEnum("Across", "steps seconds")
Frame = StrEnum("Frame", "configs runs history matches")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"packtune {packtune.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Takes the options that come before a command."""


@app.command()
def tune(
    env: Env,
    seconds: Annotated[float, typer.Option(metavar="S", help="How long it may take, in all.")],
    algorithm: Algorithm = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="The sweep folder. Default: results/ and the env's name."),
    ] = None,
    wrappers: Wrappers = None,
    overrides: Overrides = None,
    cpus: Cpus = None,
) -> None:
    """Find good settings for an env within a time, with no spec. Run it again to go on."""
    with _resumable():
        with importing():
            from packtune.cli.tuning.command import default_folder, tune_env, where_to_go_on

        out = out or default_folder(env, algorithm)
        results = tune_env(env, seconds, out, algorithm, wrappers or (), overrides or (), cpus)
    status = print_report(results, _ROWS_OF_TUNE)
    print(f"\n{printable(where_to_go_on(out))}")
    raise typer.Exit(status)


@app.command()
def init(env: Env, algorithm: Algorithm = None, wrappers: Wrappers = None) -> None:
    """Print a commented spec that suits an env, ready to run."""
    from packtune.cli.first_spec import first_spec

    print(first_spec(env, algorithm, wrappers or ()), end="")


@app.command("import")
def import_(
    file: Annotated[str, typer.Argument(metavar="FILE", help="Another tool's YAML file.")],
    env: Annotated[
        str | None, typer.Option(metavar="ID", help="The env, which picks one of several entries.")
    ] = None,
    algorithm: Annotated[
        str | None, typer.Option(help="The algorithm, where the file does not say.")
    ] = None,
) -> None:
    """Print the spec for a W&B sweep, an RL Zoo entry or an RLlib experiment."""
    from packtune.interop.importing.translation import import_file

    text, gaps = import_file(file, env, algorithm)
    for gap in gaps:
        print(f"note: {gap}", file=sys.stderr)
    sys.stdout.buffer.write(text.encode())  # A spec is UTF-8 in every locale.


@app.command()
def plan(
    spec: SpecFile,
    overrides: Overrides = None,
    gpus: Annotated[int | None, typer.Option(help="Plan for nodes with this many GPUs.")] = None,
    cpus: Cpus = None,
    nodes: Annotated[int | None, typer.Option(help="Plan for this many nodes.")] = None,
    memory: Annotated[str | None, typer.Option(help="Each node's memory, as in 64GiB.")] = None,
    gpu_memory: Annotated[
        str | None, typer.Option(help="Each GPU's memory. Default: 16GiB.")
    ] = None,
    node: Annotated[
        list[str] | None,
        typer.Option(help="Plan for such nodes, as in cpus=16,gpus=4,gpu_memory=80GiB,count=2."),
    ] = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show how a sweep would be packed into trials, and what limits them.

    It plans for this machine, a running cluster or the nodes that you describe. Trains nothing.
    """
    from packtune.cli.plan import plan_sweep
    from packtune.cluster.connection import RayOptions

    ray_options = RayOptions(cpus, simulate_gpus, address)
    facts = {"gpus": gpus, "count": nodes, "memory": memory, "gpu_memory": gpu_memory}
    summary = plan_sweep(spec, overrides or (), ray_options, node or (), **facts)
    print(json.dumps(summary.as_dict(), indent=2) if as_json else summary)


@app.command()
def run(
    spec: SpecFile,
    out: Annotated[
        str | None,
        typer.Option(
            metavar="DIR", help="The sweep folder. Default: results/ and the file's name."
        ),
    ] = None,
    overrides: Overrides = None,
    cpus: Cpus = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
    retry_failed: RetryFailed = False,
    accept_code_change: AcceptCodeChange = False,
    trust: Trust = False,
) -> None:
    """Run, resume or extend a sweep; then print the ranking and the checks."""
    if out is None:
        out = str(Path("results", Path(spec).stem))
        print(f"The sweep folder is {printable(out)}", file=sys.stderr)
    with _resumable(), head_start(not (address or simulate_gpus)):
        with importing():
            from packtune.cli.frontend import TERMINAL
            from packtune.cluster.connection import RayOptions
            from packtune.search_spaces.reading.validation import SpecReader
            from packtune.sweeps.driver import run_sweep

        ray_options = RayOptions(cpus, simulate_gpus, address)
        reader = SpecReader(spec, overrides or ())
        run_sweep(reader, out, ray_options, TERMINAL, retry_failed, accept_code_change, trust=trust)
    raise typer.Exit(report_and_judge(out))


@contextlib.contextmanager
def _resumable() -> Iterator[None]:
    """Let Ctrl-C stop the block cleanly, then print the command that resumes it, and exit."""
    try:
        with interruptible():
            yield
    except KeyboardInterrupt:
        command = shlex.join(["packtune", *sys.argv[1:]])
        print(f"Stopped. To resume:\n  {printable(command)}", file=sys.stderr)
        raise typer.Exit(130) from None


@app.command()
def extend(
    folder: SweepFolder,
    top: Annotated[int, typer.Option(metavar="N", help="How many of the best configs.")],
    steps: Annotated[float, typer.Option(metavar="S", help="The steps of each run, in all.")],
    code: MovedCode = None,
    cpus: Cpus = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
    accept_code_change: AcceptCodeChange = False,
    trust: Trust = False,
) -> None:
    """Train only the best configs of a finished sweep further."""
    with _resumable(), head_start(not (address or simulate_gpus)):
        with importing():
            from packtune.cli.frontend import TERMINAL
            from packtune.cluster.connection import RayOptions
            from packtune.sweeps.resume.extension import extend_sweep

        ray_options, moved = RayOptions(cpus, simulate_gpus, address), code and code.absolute()
        extend_sweep(
            folder, top, steps, ray_options, TERMINAL, moved, accept_code_change, trust=trust
        )
    raise typer.Exit(report_and_judge(folder))


@app.command()
def watch(
    folder: SweepFolder,
    once: Annotated[bool, typer.Option("--once", help="Show it as it is now, and exit.")] = False,
) -> None:
    """Follow a running sweep from its folder: progress, time left, leaders and failures."""
    from packtune.cli.watch import watch

    watch(folder, once)


@app.command()
def check(folder: SweepFolder) -> None:
    """Judge a stored sweep against its checks."""
    from packtune.analysis.checks.judging import judge
    from packtune.analysis.results.loading import load_results

    verdicts = judge(load_results(folder))
    print("\n".join(map(str, verdicts)))
    raise typer.Exit(status_of(verdicts))


@app.command()
def verify(
    folder: SweepFolder,
    runs: Annotated[
        list[str] | None, typer.Option("--run", metavar="RUN_ID", help="Verify only this run.")
    ] = None,
    code: MovedCode = None,
    cpus: Cpus = None,
    simulate_gpus: SimulateGpus = 0,
    address: Address = None,
    trust: Trust = False,
) -> None:
    """Train stored runs again in new processes, and compare them bit for bit."""
    from packtune.cli.frontend import TERMINAL
    from packtune.cluster.connection import RayOptions
    from packtune.sweeps.resume.verification import verify_sweep

    ray_options = RayOptions(cpus, simulate_gpus, address)
    moved = code and code.absolute()
    verdict = verify_sweep(folder, ray_options, TERMINAL, runs or (), moved, trust)
    print(verdict)
    raise typer.Exit(status_of([verdict]))


@app.command()
def report(
    folder: SweepFolder,
    format: Annotated[
        Format, typer.Option(help="The output format. JSON holds both configs and runs.")
    ] = Format.table,
    frame: Annotated[Frame, typer.Option(help="The table for CSV or Parquet.")] = Frame.configs,
    output: Output = None,
    configs: Annotated[
        list[str] | None,
        typer.Option(
            "--config", metavar="ID|RANK", help="A config to draw. Default: the best six."
        ),
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column of history to draw.")] = None,
    by: Annotated[Across | None, typer.Option(help="A figure's x axis. Default: steps.")] = None,
) -> None:
    """Report on a sweep, also while it runs. svg, pdf and png draw its learning curves."""
    from packtune.analysis.report.curves import FIGURE_FORMATS
    from packtune.analysis.report.formats import render
    from packtune.analysis.results.loading import load_results

    _require_file(format.value, output)
    if (configs or column or by) and format not in FIGURE_FORMATS:
        raise BadInput(
            "--config, --column and --by are for a figure: pass --format svg, pdf or png"
        )
    curves = {"names": configs or (), "column": column, "by": (by or Across.steps).value}
    _write(render(load_results(folder), format.value, frame.value, **curves), output)


@app.command()
def compare(
    folders: Annotated[
        list[str],
        typer.Argument(metavar="DIR ... BASELINE", help="Sweep folders. The last is the baseline."),
    ],
    format: Annotated[
        ComparisonFormat, typer.Option(help="The output format. svg, pdf and png are a figure.")
    ] = ComparisonFormat.table,
    output: Output = None,
    labels: Annotated[
        list[str] | None,
        typer.Option("--label", help="One for each folder, in order. Default: the spec's name."),
    ] = None,
    objective: Annotated[
        str | None, typer.Option(help="What to compare by. Default: what the folders rank by.")
    ] = None,
    direction: Annotated[
        Direction | None, typer.Option(help="Which is better. Default: as the folders rank.")
    ] = None,
    same_task: Annotated[
        bool,
        typer.Option("--same-task", help="Compare though envs or wrappers differ: rewards do not."),
    ] = False,
) -> None:
    """Compare each folder's winner with the last one's, with intervals and tuning budgets."""
    from packtune.analysis.comparison.entries import entries_of
    from packtune.analysis.comparison.formats import WITH_NOTES, render
    from packtune.analysis.comparison.notes import notes
    from packtune.analysis.comparison.table import comparison_frame
    from packtune.analysis.comparison.terms import equal_terms
    from packtune.analysis.results.loading import load_results

    _require_file(format.value, output)
    entries = entries_of(list(map(load_results, folders)), labels or ())
    terms = equal_terms(entries, objective, direction.value if direction else None, same_task)
    frame = comparison_frame(terms)
    _write(render(terms, frame, format.value), output)
    for remark in () if format in WITH_NOTES else notes(terms, frame):
        note(remark)


def _require_file(format: str, output: Path | None) -> None:
    if format in ("parquet", "pdf", "png") and not output and sys.stdout.isatty():
        raise BadInput(f"{format} is not text: pass --output FILE")


def _write(content: bytes, output: Path | None) -> None:
    from packtune.store.files.storage import Storage

    if output:
        try:
            Storage(output.parent).write(output.name, content)
        except SweepError as error:
            raise BadInput(str(error)) from None
    else:
        sys.stdout.buffer.write(content)


@app.command()
def export(
    folder: SweepFolder,
    output: Annotated[str, typer.Option(metavar="DIR", help="The folder to write.")],
    config: Annotated[str | None, typer.Option(help="A config id. Default: the best.")] = None,
    env: Annotated[
        str | None, typer.Option(help="Whose policy, in a list of envs. Default: the first.")
    ] = None,
    trust: Trust = False,
) -> None:
    """Write the best config as a spec and an RLlib script, with its policy and Optuna study."""
    from packtune.interop.export.exporting import export_config

    for remark in export_config(folder, output, config, env, trust=trust):
        note(remark)


job_commands.add_to(app)


def main() -> None:
    sys.exit(exit_status(lambda: app(prog_name="packtune")))
