"""How a command ends: what it prints last, and its exit status."""

import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

from packtune.analysis.display import printable
from packtune.errors import BadInput, SweepError

if TYPE_CHECKING:
    from packtune.analysis.checks.verdicts import Verdict
    from packtune.analysis.results.loading import Results


def status_of(verdicts: Iterable["Verdict"]) -> int:
    """The exit status for these verdicts: 0 if all passed, else 1."""
    return 0 if all(verdict.passed for verdict in verdicts) else 1


def report_and_judge(location: str) -> int:
    """Print a sweep's ranking and checks, and return the exit status that the checks give."""
    from packtune.analysis.results.loading import load_results

    return print_report(load_results(location))


def print_report(results: "Results", rows: int | None = None) -> int:
    """As `report_and_judge`, for a loaded sweep, with at most so many `rows` of its ranking."""
    from packtune.analysis.checks.judging import judge
    from packtune.analysis.report.formats import terminal_report

    verdicts = judge(results)
    print(terminal_report(results, verdicts, rows))
    return status_of(verdicts)


def exit_status(command: Callable[[], int]) -> int:
    """Run a command and return its exit status. An expected error is printed with no traceback."""
    try:
        return command()
    except (BadInput, SweepError) as error:
        print(printable(str(error), keep="\n"), file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
