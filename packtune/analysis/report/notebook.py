"""A sweep as a notebook's output: the start of its report, as a small piece of HTML.

The notebook's theme styles it, so it has no script, no style sheet and no text colour of its own.
"""

import base64

import jinja2

from packtune.analysis.checks.judging import check
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.curve_figure import SCREEN_DPI, CurveChoice, as_file, draw_curves
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.remarks import remarks
from packtune.analysis.results.base import Results

_ROWS, _INCIDENTS = 10, 5


def notebook_html(sweep: Results) -> str:
    loader = jinja2.PackageLoader("packtune.analysis.report", ".")
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    header, rows = summary.ranking(sweep, _ROWS)
    problems = incidents(sweep)
    return page.get_template("notebook.html").render(
        answer=answer(sweep),
        headline=summary.headline(sweep),
        verdicts=check(sweep),
        header=header,
        rows=rows,
        more_rows=len(sweep.configs) - len(rows),
        notes=remarks(sweep) + problems[:_INCIDENTS],
        more_incidents=len(problems[_INCIDENTS:]),
        curves=_curves(sweep),
    )


def _curves(sweep: Results) -> str | None:
    """A PNG in base 64, or None while there is no curve to draw."""
    figure = draw_curves(sweep, CurveChoice())
    if not any(axes.lines for axes in figure.axes):
        return None
    return base64.b64encode(as_file(figure, "png", SCREEN_DPI)).decode()
