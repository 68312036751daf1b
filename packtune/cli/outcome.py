"""How a command ends: what it prints last, and its exit status."""

import sys
from collections.abc import Callable, Iterable

from packtune.analysis.display import printable
from packtune.analysis.verdicts import Verdict
from packtune.errors import BadInput, SweepError


def status_of(verdicts: Iterable[Verdict]) -> int:
    return 0 if all(verdict.passed for verdict in verdicts) else 1


def report_and_judge(location: str) -> int:
    from packtune.analysis.checks import check
    from packtune.analysis.reports import terminal_report
    from packtune.analysis.sweep import load

    sweep = load(location)
    verdicts = check(sweep)
    print(terminal_report(sweep, verdicts))
    return status_of(verdicts)


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except (BadInput, SweepError) as error:
        print(printable(str(error), keep="\n"), file=sys.stderr)
        return 2 if isinstance(error, BadInput) else 1
