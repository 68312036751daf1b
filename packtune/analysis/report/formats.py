"""Renders a sweep's report as terminal text, Markdown, HTML, JSON, CSV, Parquet or a figure."""

import dataclasses
import json
from typing import Any

import pandas as pd

from packtune.analysis.checks.judging import judge
from packtune.analysis.checks.verdicts import Verdict
from packtune.analysis.display import printable, strict_json
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.curves import FIGURE_FORMATS, PRINT_DPI, as_file, draw_curves
from packtune.analysis.report.front import alternative
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.remarks import remarks
from packtune.analysis.report.tables import tables
from packtune.analysis.report.writing import as_csv, as_markdown, as_text, escaped, joined
from packtune.analysis.results.importance import importance_table
from packtune.analysis.results.loading import Results
from packtune.analysis.results.parameters import parameter_frame

_TABLE_ROWS, _INCIDENTS = 40, 16


def render(results: Results, format: str, frame: str = "configs", **curves: Any) -> bytes:
    """Render a sweep's report. CSV and Parquet hold one `frame`; `curves` go to `draw_curves`."""
    if format in FIGURE_FORMATS:
        return as_file(draw_curves(results, **curves), format, PRINT_DPI)
    if format == "csv":
        return as_csv(getattr(results, frame)).encode()
    if format == "parquet":
        return _parquet_report(getattr(results, frame))
    if format == "json":
        return _json_report(results).encode()
    if format == "html":
        from packtune.analysis.report.page.rendering import html_report

        return html_report(results).encode()
    readable = _markdown_report if format == "markdown" else terminal_report
    return (readable(results, judge(results)) + "\n").encode()


def _hidden_rows_note(results: Results, rows: int = _TABLE_ROWS) -> list[str]:
    hidden = len(results.configs) - rows
    return [f"... and {hidden:,} more; --format csv lists them all"] if hidden > 0 else []


def terminal_report(results: Results, verdicts: list[Verdict], rows: int | None = None) -> str:
    """The plain text that `packtune run` ends with, and that `packtune report` prints."""
    rows = rows or _TABLE_ROWS
    return joined(
        [
            [summary.headline(results), answer(results), *filter(None, [alternative(results)])],
            as_text(summary.ranking(results, rows)) + _hidden_rows_note(results, rows),
            remarks(results) + incidents(results)[:_INCIDENTS],
            *([f"{printable(title)}:", *as_text(grid)] for title, grid in tables(results).items()),
            [str(verdict) for verdict in verdicts],
        ]
    )


def _markdown_report(results: Results, verdicts: list[Verdict]) -> str:
    def listed(lines: list[Any]) -> list[str]:
        return [f"- {escaped(str(line))}" for line in lines]

    return joined(
        [
            [f"# {escaped(summary.headline(results))}"],
            *([escaped(line)] for line in (answer(results), alternative(results)) if line),
            listed(verdicts),
            as_markdown(summary.ranking(results, _TABLE_ROWS)),
            listed(_hidden_rows_note(results) + remarks(results) + incidents(results)[:_INCIDENTS]),
            *(
                [f"## {escaped(title)}\n", *as_markdown(grid)]
                for title, grid in tables(results).items()
            ),
            [escaped(summary.versions(results))],
        ]
    )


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
        "parameters": parameter_frame(results).to_dict("index"),
        "configs": results.configs.to_dict("records"),
        "runs": results.runs.to_dict("records"),
    }
    if results.spec.self_play:
        data["matches"] = results.matches.to_dict("records")
    return json.dumps(strict_json(data), indent=1) + "\n"
