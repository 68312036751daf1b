"""Renders a sweep as HTML: the report page, and the summary that a notebook shows."""

import base64
import json
from typing import Any

import jinja2

from packtune.analysis.checks.judging import judge
from packtune.analysis.display import strict_json
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.curves import COLOURS, SCREEN_DPI, as_file, draw_curves
from packtune.analysis.report.front import alternative, front_table
from packtune.analysis.report.games import games_table
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.page.data import page_data
from packtune.analysis.report.page.figures import CHARTS, MOST_DRAWN
from packtune.analysis.report.parameters import parameter_table
from packtune.analysis.report.remarks import remarks
from packtune.analysis.report.tables import tables
from packtune.analysis.results.loading import Results

_PAGE_INCIDENTS, _NOTEBOOK_INCIDENTS, _NOTEBOOK_ROWS = 100, 5, 10
_LOADER = jinja2.PackageLoader("packtune.analysis.report.page", ".")
_TEMPLATES = jinja2.Environment(
    loader=_LOADER, autoescape=True, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.policies["json.dumps_kwargs"] = {"separators": (",", ":")}


def _render(template: str, results: Results, **more: Any) -> str:
    return _TEMPLATES.get_template(template).render(
        headline=summary.headline(results),
        answer=answer(results),
        alternative=alternative(results),
        verdicts=judge(results),
        remarks=remarks(results),
        **more,
    )


def html_report(results: Results) -> str:
    """Render the report as one page that needs no network. page.js runs it in the browser."""
    from plotly.offline import get_plotlyjs

    charts = {
        key: [figure for figure in section.figures(results) if figure["data"]]
        for key, section in CHARTS.items()
    }
    return _render(
        "page.html",
        results,
        name=results.spec.name,
        tables=tables(results),
        incidents=incidents(results)[:_PAGE_INCIDENTS],
        sections={key: section for key, section in CHARTS.items() if charts[key]},
        is_sampled=len(results.configs) > MOST_DRAWN,
        data=strict_json(page_data(results) | {"charts": charts, "colours": COLOURS}),
        command=summary.command(results),
        versions=summary.versions(results),
        spec=json.dumps(results.manifest.spec, indent=1, ensure_ascii=False),
        style=_LOADER.get_source(_TEMPLATES, "page.css")[0],
        script=_LOADER.get_source(_TEMPLATES, "page.js")[0],
        plotly=get_plotlyjs(),
    )


def notebook_html(results: Results) -> str:
    """Render the start of the report for a notebook, whose theme styles it. It has no script."""
    (header, rows), problems = summary.ranking(results, _NOTEBOOK_ROWS), incidents(results)
    figure = draw_curves(results)
    has_curves = any(axes.lines for axes in figure.axes)
    return _render(
        "notebook.html",
        results,
        header=header,
        rows=rows,
        tables=dict([*front_table(results), *games_table(results), *parameter_table(results)]),
        more_rows=len(results.configs) - len(rows),
        incidents=problems[:_NOTEBOOK_INCIDENTS],
        more_incidents=len(problems[_NOTEBOOK_INCIDENTS:]),
        curves=has_curves and base64.b64encode(as_file(figure, "png", SCREEN_DPI)).decode(),
    )
