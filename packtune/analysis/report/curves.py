"""Learning curves: each config's curve over its seeds, and the matplotlib figure of them."""

import contextlib
import functools
import io
import math
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.display import printable
from packtune.analysis.report.labels import short_labels
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import iqm
from packtune.errors import BadInput, not_one_of, suggestion
from packtune.store.runs.scores import SCORED_EPISODES

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9"]
"""Okabe and Ito's, which stay apart under colour blindness."""
_POINTS = 200
_NOT_RESULTS = ("rerun", "iteration", "steps", "seconds", SCORED_EPISODES)
FIGURE_FORMATS = ("svg", "pdf", "png")
SCREEN_DPI, PRINT_DPI = 110, 200
_X_AXES = {"steps": "env steps", "seconds": "seconds"}
MOST_CURVES = 24
_PANELS_IN_A_ROW, _LEGEND_LETTERS = 3, 72
_STYLE: Any = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "packtune",
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
}
# Without a date, one sweep always gives the same file.
_UNDATED: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


class Band(NamedTuple):
    """At each x, the interquartile mean over seeds, the lowest seed and the highest."""

    x: np.ndarray
    middle: np.ndarray
    low: np.ndarray
    high: np.ndarray


def plottable_columns(results: Results) -> list[str]:
    """The columns of `history` that hold numbers. The one to show by default comes first."""
    numeric = results.history.select_dtypes("number").columns
    leading = [name for name in (results.spec.objective, "score") if name in numeric]
    return list(dict.fromkeys([*leading, *(n for n in numeric if n not in _NOT_RESULTS)]))


def band(results: Results, config_id: str, env: str, column: str, by: str) -> Band | None:
    """A config's curve over the search's seeds. A run that has ended keeps its last value."""
    runs = results.searched_runs
    own = results.history_of(runs[(runs["config_id"] == config_id) & (runs["env"] == env)])
    return band_of(own, column, by)


def band_of(history: pd.DataFrame, column: str, by: str, end: float = math.inf) -> Band | None:
    """The curve of the runs in these rows of `history`, no further than `end`."""
    if not len(own := history[np.isfinite(history[column])]):
        return None
    x = np.unique(np.linspace(own[by].min(), own[by].max(), _POINTS).clip(max=end))
    seeds = np.array([np.interp(x, each[by], each[column]) for _, each in own.groupby("run_id")])
    return Band(x, iqm(seeds.T), seeds.min(axis=0), seeds.max(axis=0))


def as_file(figure: "Figure", format: str, dpi: float) -> bytes:
    content = io.BytesIO()
    with styled():
        figure.savefig(content, format=format, dpi=dpi, metadata=_UNDATED[format])
    return content.getvalue()


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """The style of every figure, under which a user's text is never read as maths."""
    import matplotlib

    # A font that lacks a letter of the user's text draws a box, and need not say so too.
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings(action="ignore"):
        yield


def draw_curves(
    results: Results, names: Sequence[str] = (), column: str | None = None, by: str = "steps"
) -> "Figure":
    """Draw the figure of `Sweep.plot`: each config's interquartile mean inside its seeds' range."""
    from matplotlib.figure import Figure

    columns, envs = plottable_columns(results), results.spec.envs
    configs = results.configs.iloc[_chosen(results, names)]
    if (column := column or columns[0]) not in columns:
        raise BadInput(f"column: {not_one_of(column, columns)}")
    if by not in _X_AXES:
        raise BadInput(f"by: {not_one_of(by, _X_AXES)}")
    across, down = min(len(envs), _PANELS_IN_A_ROW), math.ceil(len(envs) / _PANELS_IN_A_ROW)
    labels = [
        textwrap.wrap(f"{row + 1}. {label}", _LEGEND_LETTERS)
        for row, label in zip(configs.index, short_labels(results.spec, configs), strict=True)
    ]
    with styled():
        size = max(3.2 * across, 5.5), 2.8 * down + 0.2 * sum(map(len, labels))
        figure, lines = Figure(size, layout="constrained"), {}
        for index, env in enumerate(envs, start=1):
            axes = figure.add_subplot(down, across, index, title=printable(env))
            axes.set(xlabel=_X_AXES[by], ylabel=printable(column))
            axes.ticklabel_format(axis="x", scilimits=(-3, 4))
            for order, config_id in enumerate(configs["config_id"]):
                if curve := band(results, config_id, env, column, by):
                    lines["\n".join(labels[order])] = draw_band(axes, curve, order)
        if lines:
            figure.legend(lines.values(), lines, loc="outside lower center", frameon=False)
    # A notebook shows a figure only after pyplot has been used, unless the figure has this method.
    vars(figure)["_repr_png_"] = functools.partial(as_file, figure, "png", SCREEN_DPI)
    return figure


def draw_band(axes: "Axes", curve: Band, order: int) -> Any:
    """Draw the `order`th config in its own colour and dashes. Returns its line, for the legend."""
    colour, style = COLOURS[order % len(COLOURS)], ("-", "--", ":", "-.")[order // len(COLOURS)]
    axes.fill_between(curve.x, curve.low, curve.high, color=colour, alpha=0.15, lw=0)
    marker = "." if len(curve.x) == 1 else ""
    return axes.plot(curve.x, curve.middle, style, color=colour, marker=marker)[0]


def _chosen(results: Results, names: Sequence[str]) -> list[int]:
    """The rows of `configs` that these ids or ranks name; with none, the best few."""
    ids = list(results.configs["config_id"])
    known = {str(row + 1): row for row in range(len(ids))} | {n: row for row, n in enumerate(ids)}
    for name in names:
        if name not in known:
            raise BadInput(f"no config has the id or rank '{name}'; {suggestion(name, ids)}")
    if len(names) > MOST_CURVES:
        raise BadInput(f"a figure shows at most {MOST_CURVES} configs")
    return list(dict.fromkeys(known[name] for name in names) or range(len(ids))[: len(COLOURS)])
