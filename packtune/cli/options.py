"""The arguments and options that several commands share, and how a command prints a note."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from packtune.analysis.display import printable

SpecFile = Annotated[str, typer.Argument(metavar="SPEC", help="A spec file, in YAML or JSON.")]
SweepFolder = Annotated[str, typer.Argument(metavar="DIR", help="A sweep folder.")]
Env = Annotated[str, typer.Argument(metavar="ENV", help="A Gymnasium id, or file.py:Class.")]
Algorithm = Annotated[
    str | None,
    typer.Option(
        help="PPO, DQN, SAC, TD3, or your subclass as file.py:Class. Default: PPO, but SAC or DQN "
        "for a goal env."
    ),
]
Wrappers = Annotated[
    list[str] | None,
    typer.Option(
        "--wrapper",
        metavar="package.module:Class",
        help="A wrapper for the env. Repeat it for more, innermost first.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Option(
        "--set", metavar="KEY=VALUE", help="Override a key, as in lr=1e-3 or stop.steps=1e5."
    ),
]
Cpus = Annotated[int | None, typer.Option(help="How many CPUs to use. Default: this machine's.")]
SimulateGpus = Annotated[
    int, typer.Option(help="Pretend to have this many GPUs: Ray reserves them, the CPU computes.")
]
Address = Annotated[str | None, typer.Option(help="Use the running Ray cluster at HOST:PORT.")]
RetryFailed = Annotated[
    bool, typer.Option("--retry-failed", help="Also retry the runs that failed.")
]
AcceptCodeChange = Annotated[
    bool,
    typer.Option(
        "--accept-code-change",
        help="Go on though your code has changed. Reports say which runs had which code.",
    ),
]
Trust = Annotated[
    bool,
    typer.Option("--trust", help="Run the code that the folder names or holds, whoever wrote it."),
]
MovedCode = Annotated[
    Path | None, typer.Option(help="The folder of the spec's env file, if it has moved.")
]


def note(remark: str) -> None:
    print(f"note: {printable(remark)}", file=sys.stderr)
