"""The HTML report: one file that needs no network."""

import json

import jinja2
from plotly.offline import get_plotlyjs

from packtune.analysis import figures, summary
from packtune.analysis.checks import check
from packtune.analysis.display import strict_json
from packtune.analysis.sweep import Sweep

_MAX_ROWS, _MAX_PARAMETERS, _MAX_INCIDENTS = 1000, 12, 100


def html_report(sweep: Sweep) -> str:
    """Render a sweep's report as one HTML page, with its charts and Plotly embedded."""
    scored = bool(sweep.configs["score"].notna().any())
    searched = [name for name in sweep._spec.searched if scored and name in sweep.configs]
    charts = {
        "curves": [figures.learning_curves(sweep)] if scored else [],
        "parameters": [
            figures.against_parameter(sweep, name) for name in searched[:_MAX_PARAMETERS]
        ],
        "parallel": [figures.parallel_coordinates(sweep)] if searched else [],
        "importances": [figures.importance_bars(sweep)] if searched else [],
        "timeline": [figures.timeline(sweep)] if sweep.runs["started"].notna().any() else [],
    }
    loader = jinja2.PackageLoader("packtune.analysis", ".")
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return page.get_template("page.html").render(
        name=sweep._spec.name,
        headline=summary.headline(sweep),
        verdicts=check(sweep),
        ranking=summary.ranking(sweep, _MAX_ROWS),
        hidden=max(len(sweep.configs) - _MAX_ROWS, 0),
        remarks=summary.remarks(sweep),
        comparisons=summary.comparisons(sweep),
        incidents=summary.incidents(sweep)[:_MAX_INCIDENTS],
        charts=strict_json({name: [f for f in each if f["data"]] for name, each in charts.items()}),
        command=summary.command(sweep),
        versions=summary.versions(sweep),
        spec=json.dumps(sweep.spec, indent=1, ensure_ascii=False),
        plotly=get_plotlyjs(),
    )
