"""A sweep as a notebook's output: the start of its report, as a small piece of HTML.

The notebook's theme styles it, so it has no script, no style sheet and no text colour of its own.
"""

import base64

import jinja2

from packtune.analysis.checks.judging import judge
from packtune.analysis.report import summary
from packtune.analysis.report.answer import answer
from packtune.analysis.report.curves import SCREEN_DPI, CurveChoice, as_file, draw_curves
from packtune.analysis.report.incidents import incidents
from packtune.analysis.report.remarks import remarks
from packtune.analysis.results.loading import Results

_ROWS, _INCIDENTS = 10, 5


def notebook_html(results: Results) -> str:
    loader = jinja2.PackageLoader("packtune.analysis.report", ".")
    page = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    header, rows = summary.ranking(results, _ROWS)
    problems = incidents(results)
    return page.get_template("notebook.html").render(
        answer=answer(results),
        headline=summary.headline(results),
        verdicts=judge(results),
        header=header,
        rows=rows,
        more_rows=len(results.configs) - len(rows),
        notes=remarks(results) + problems[:_INCIDENTS],
        more_incidents=len(problems[_INCIDENTS:]),
        curves=_curves(results),
    )


def _curves(results: Results) -> str | None:
    """A PNG in base 64, or None while there is no curve to draw."""
    figure = draw_curves(results, CurveChoice())
    if not any(axes.lines for axes in figure.axes):
        return None
    return base64.b64encode(as_file(figure, "png", SCREEN_DPI)).decode()
