"""The HTML report: one file that needs no network. page.js is what it does in the browser."""

import json

import jinja2
from plotly.offline import get_plotlyjs

from packtune.analysis.checks.judging import check
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.display import strict_json
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.page import figures
from packtune.analysis.report.page.data import page_data
from packtune.analysis.report.remarks import remarks
from packtune.analysis.report.tables import tables
from packtune.analysis.results.curves import COLOURS
from packtune.analysis.results.sweep import Sweep

_MAX_PARAMETERS, _MAX_INCIDENTS = 12, 100


def html_report(sweep: Sweep) -> str:
    """Render a sweep's report as one HTML page, with its data and Plotly embedded."""
    spec, scored = sweep._spec, bool(sweep.configs["objective"].notna().any())
    # A population's final values are not those that it trained with.
    searched = spec.searched if scored and spec.search.method != "pbt" else []
    charts = {
        "profiles": [figures.profiles(sweep)] if scored and spec.envs[1:] else [],
        "schedule": figures.schedules(sweep)[:_MAX_PARAMETERS] if scored else [],
        "parameters": [figures.against_parameter(sweep, n) for n in searched[:_MAX_PARAMETERS]],
        "parallel": [figures.parallel_coordinates(sweep)] if searched else [],
        "importances": [figures.importance_bars(sweep)] if searched else [],
        "timeline": [figures.timeline(sweep)] if sweep.runs["started"].notna().any() else [],
    }
    charts = {name: [each for each in listed if each["data"]] for name, listed in charts.items()}
    loader = jinja2.PackageLoader("packtune.analysis.report.page", ".")
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return page.get_template("page.html").render(
        name=spec.name,
        headline=summary.headline(sweep),
        answer=answer(sweep),
        verdicts=check(sweep),
        remarks=remarks(sweep),
        tables=tables(sweep),
        incidents=incidents(sweep)[:_MAX_INCIDENTS],
        charts=charts,
        is_sampled=len(sweep.configs) > figures.MOST_DRAWN,
        data=strict_json(page_data(sweep) | {"charts": charts, "colours": COLOURS}),
        command=summary.command(sweep),
        versions=summary.versions(sweep),
        spec=json.dumps(sweep.spec, indent=1, ensure_ascii=False),
        style=loader.get_source(page, "page.css")[0],
        script=loader.get_source(page, "page.js")[0],
        plotly=get_plotlyjs(),
    )
