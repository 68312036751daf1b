"""The HTML report: one file that needs no network. page.js is what it does in the browser."""

import json

import jinja2
from plotly.offline import get_plotlyjs

from packtune.analysis.checks.judging import judge
from packtune.analysis.display import strict_json
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.curves import COLOURS
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.page import figures
from packtune.analysis.report.page.data import page_data
from packtune.analysis.report.remarks import remarks
from packtune.analysis.report.tables import tables
from packtune.analysis.results.loading import Results

_MAX_PARAMETERS, _MAX_INCIDENTS = 12, 100


def html_report(results: Results) -> str:
    """Render a sweep's report as one HTML page, with its data and Plotly embedded."""
    spec, scored = results.spec, bool(results.configs["objective"].notna().any())
    # A population's final values are not those that it trained with.
    searched = spec.searched if scored and spec.search.method != "pbt" else []
    charts = {
        "profiles": [figures.profiles(results)] if scored and spec.envs[1:] else [],
        "schedule": figures.schedules(results)[:_MAX_PARAMETERS] if scored else [],
        "parameters": [figures.against_parameter(results, n) for n in searched[:_MAX_PARAMETERS]],
        "parallel": [figures.parallel_coordinates(results)] if searched else [],
        "importances": [figures.importance_bars(results)] if searched else [],
        "timeline": [figures.timeline(results)] if results.runs["started"].notna().any() else [],
    }
    charts = {name: [each for each in listed if each["data"]] for name, listed in charts.items()}
    loader = jinja2.PackageLoader("packtune.analysis.report.page", ".")
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    page.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return page.get_template("page.html").render(
        name=spec.name,
        headline=summary.headline(results),
        answer=answer(results),
        verdicts=judge(results),
        remarks=remarks(results),
        tables=tables(results),
        incidents=incidents(results)[:_MAX_INCIDENTS],
        charts=charts,
        is_sampled=len(results.configs) > figures.MOST_DRAWN,
        data=strict_json(page_data(results) | {"charts": charts, "colours": COLOURS}),
        command=summary.command(results),
        versions=summary.versions(results),
        spec=json.dumps(results.manifest.spec, indent=1, ensure_ascii=False),
        style=loader.get_source(page, "page.css")[0],
        script=loader.get_source(page, "page.js")[0],
        plotly=get_plotlyjs(),
    )
