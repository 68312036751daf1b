"""A sweep as a terminal table, CSV or JSON."""

import dataclasses
import io
import json
import math
from typing import Any

import pandas as pd
from rich.console import Console

from packtune.analysis import summary
from packtune.analysis.checks import check
from packtune.analysis.display import table_of
from packtune.analysis.sweep import Sweep
from packtune.analysis.verdicts import Verdict

_TABLE_ROWS, _INCIDENTS = 40, 10
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def render(sweep: Sweep, format: str, frame: str = "configs") -> bytes:
    if format == "csv":
        return csv_report(getattr(sweep, frame)).encode()
    if format == "json":
        return json_report(sweep).encode()
    return (terminal_report(sweep, check(sweep)) + "\n").encode()


def terminal_report(sweep: Sweep, verdicts: list[Verdict]) -> str:
    table = io.StringIO()
    console = Console(file=table, width=10_000, color_system=None)
    console.print(table_of(*summary.ranking(sweep, _TABLE_ROWS)))
    hidden = len(sweep.configs) - _TABLE_ROWS
    more = [f"... and {hidden:,} more; --format csv lists them all"] * (hidden > 0)
    sections = [
        [summary.headline(sweep)],
        [line.rstrip() for line in table.getvalue().splitlines()] + more,
        summary.remarks(sweep) + summary.incidents(sweep)[:_INCIDENTS],
        [str(verdict) for verdict in verdicts],
    ]
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def _inert(value: Any) -> Any:
    if isinstance(value, tuple | list | dict):
        return json.dumps(value)
    return "'" + value if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def csv_report(frame: pd.DataFrame) -> str:
    texts = [name for name in frame.columns if frame[name].dtype.kind == "O"]
    return str(
        frame.assign(**{name: frame[name].map(_inert) for name in texts}).to_csv(index=False)
    )


def _strict(value: Any) -> Any:
    """JSON has no NaN, infinity or date."""
    if isinstance(value, dict):
        return {key: _strict(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(each) for each in value]
    if value is pd.NaT or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value.isoformat() if isinstance(value, pd.Timestamp) else value


def json_report(sweep: Sweep) -> str:
    data = {
        "name": sweep._spec.name,
        "complete": sweep.complete,
        "simulated": bool(sweep.runs["simulated"].any()),
        "checks": [dataclasses.asdict(verdict) for verdict in check(sweep)],
        "spec": sweep.spec,
        "launches": sweep._manifest.launches,
        "configs": sweep.configs.to_dict("records"),
        "runs": sweep.runs.to_dict("records"),
    }
    return json.dumps(_strict(data), indent=1) + "\n"
