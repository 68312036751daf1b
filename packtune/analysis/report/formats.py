"""Renders a sweep's report as terminal text, Markdown, HTML, JSON, CSV, Parquet or a figure."""

import dataclasses
import io
import json
import re
from typing import Any

import pandas as pd
from rich.console import Console

from packtune.analysis.checks.judging import judge
from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.display import Grid, printable, strict_json, table_of
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.curves import FIGURE_FORMATS, PRINT_DPI, as_file, draw_curves
from packtune.analysis.report.front import alternative
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.remarks import remarks
from packtune.analysis.report.tables import tables
from packtune.analysis.results.importance import importance_table
from packtune.analysis.results.loading import Results

_TABLE_ROWS, _INCIDENTS = 40, 16
# A spreadsheet takes a cell that starts with one of these for a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def render(results: Results, format: str, frame: str = "configs", **curves: Any) -> bytes:
    """Render a sweep's report. CSV and Parquet hold one `frame`; `curves` go to `draw_curves`."""
    if format in FIGURE_FORMATS:
        return as_file(draw_curves(results, **curves), format, PRINT_DPI)
    if format == "csv":
        return _csv_report(getattr(results, frame)).encode()
    if format == "parquet":
        return _parquet_report(getattr(results, frame))
    if format == "json":
        return _json_report(results).encode()
    if format == "html":
        from packtune.analysis.report.page.rendering import html_report

        return html_report(results).encode()
    readable = _markdown_report if format == "markdown" else terminal_report
    return (readable(results, judge(results)) + "\n").encode()


def _hidden_rows_note(results: Results) -> list[str]:
    hidden = len(results.configs) - _TABLE_ROWS
    return [f"... and {hidden:,} more; --format csv lists them all"] if hidden > 0 else []


def _joined(sections: list[list[str]]) -> str:
    return "\n\n".join("\n".join(lines) for lines in sections if lines)


def terminal_report(results: Results, verdicts: list[Verdict]) -> str:
    """The plain text that `packtune run` ends with, and that `packtune report` prints."""

    def drawn(grid: Grid) -> list[str]:
        text = io.StringIO()
        Console(file=text, width=10_000, color_system=None).print(table_of(*grid))
        return [line.rstrip() for line in text.getvalue().splitlines()]

    return _joined(
        [
            [summary.headline(results), answer(results), *filter(None, [alternative(results)])],
            drawn(summary.ranking(results, _TABLE_ROWS)) + _hidden_rows_note(results),
            remarks(results) + incidents(results)[:_INCIDENTS],
            *([f"{printable(title)}:", *drawn(grid)] for title, grid in tables(results).items()),
            [str(verdict) for verdict in verdicts],
        ]
    )


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|#&~$!])", r"\\\1", printable(text))


def _markdown_report(results: Results, verdicts: list[Verdict]) -> str:
    def drawn(grid: Grid) -> list[str]:
        header, *rows = ([_escaped(value) for value in row] for row in (grid[0], *grid[1]))
        return [f"| {' | '.join(row)} |" for row in (header, ["---:"] * len(header), *rows)]

    def listed(lines: list[Any]) -> list[str]:
        return [f"- {_escaped(str(line))}" for line in lines]

    return _joined(
        [
            [f"# {_escaped(summary.headline(results))}"],
            *([_escaped(line)] for line in (answer(results), alternative(results)) if line),
            listed(verdicts),
            drawn(summary.ranking(results, _TABLE_ROWS)),
            listed(_hidden_rows_note(results) + remarks(results) + incidents(results)[:_INCIDENTS]),
            *([f"## {_escaped(title)}\n", *drawn(grid)] for title, grid in tables(results).items()),
            [_escaped(summary.versions(results))],
        ]
    )


def _csv_safe(value: Any) -> Any:
    """Make a value safe for a CSV cell: no control characters, and no spreadsheet formula."""
    if isinstance(value, tuple | list | dict):
        return json.dumps(value)
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if value.startswith(_FORMULA_STARTS) else printable(value)


def _csv_report(frame: pd.DataFrame) -> str:
    texts = [name for name in frame.columns if frame[name].dtype.kind == "O"]
    safe = frame.assign(**{name: frame[name].map(_csv_safe) for name in texts})
    return str(safe.to_csv(index=False))


def _parquet_report(frame: pd.DataFrame) -> bytes:
    """Encode a frame as Parquet, where a column of lists, mappings or mixed types becomes JSON."""
    uniform = ("string", "boolean", "integer", "floating", "empty")
    mixed = [n for n in frame.columns if frame[n].dtype == object]
    mixed = [n for n in mixed if pd.api.types.infer_dtype(frame[n]) not in uniform]
    as_json = {name: [json.dumps(strict_json(value)) for value in frame[name]] for name in mixed}
    return bytes(frame.assign(**as_json).to_parquet(index=False))


def _json_report(results: Results) -> str:
    data = {
        "name": results.spec.name,
        "complete": results.complete,
        "simulated": bool(results.runs["simulated"].any()),
        "checks": [dataclasses.asdict(verdict) for verdict in judge(results)],
        "answer": answer(results),
        "alternative": alternative(results),
        "tables": {title: [header, *rows] for title, (header, rows) in tables(results).items()},
        "remarks": remarks(results),
        "incidents": incidents(results, in_full=True),
        "spec": results.manifest.spec,
        "launches": results.manifest.launches,
        "importances": importance_table(results)["importance"].to_dict(),
        "configs": results.configs.to_dict("records"),
        "runs": results.runs.to_dict("records"),
    }
    return json.dumps(strict_json(data), indent=1) + "\n"
