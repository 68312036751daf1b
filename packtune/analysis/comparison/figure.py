"""Draws a comparison: the winners' learning curves, and their differences from the baseline."""

import math
import textwrap
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from packtune.analysis.comparison.table import DIFFERENCE
from packtune.analysis.comparison.terms import Terms
from packtune.analysis.display import plural, printable
from packtune.analysis.report.curves import COLOURS, MOST_CURVES, band_of, draw_band, styled
from packtune.errors import BadInput

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_PANELS_IN_A_ROW, _CURVES_HEIGHT = 3, 2.6


def draw_comparison(terms: Terms, frame: pd.DataFrame) -> "Figure":
    """For each env, the curves above the differences. A list of envs ends with their aggregate."""
    from matplotlib.figure import Figure

    envs, count = terms.envs, len(terms.entries)
    if count > MOST_CURVES:
        raise BadInput(f"a figure shows at most {MOST_CURVES} folders")
    across, down = min(len(envs), _PANELS_IN_A_ROW), math.ceil(len(envs) / _PANELS_IN_A_ROW)
    strip = 0.25 * count
    heights = [_CURVES_HEIGHT, strip] * down + [strip] * bool(envs[1:])
    labels = [
        textwrap.fill(f"{printable(row['label'])}{' (baseline)' * (at == count - 1)}", 50)
        + f", {plural(row['seeds'], 'held-out seed' if row['held_out'] else 'search seed')}"
        for at, row in enumerate(frame[:count].to_dict("records"))
    ]
    with styled():
        size = max(3.6 * across, 5.5), sum(heights) + 0.5 * len(heights) + 0.2 * count
        figure = Figure(size, layout="constrained")
        lines: dict[int, Any] = {}
        cells = figure.add_gridspec(len(heights), across, height_ratios=heights)
        for index, env in enumerate(envs):
            row, column = divmod(index, across)
            lines |= _draw_curves(figure.add_subplot(cells[2 * row, column]), terms, env)
            rows = frame[-count * len(envs) :][count * index : count * (index + 1)]
            _draw_differences(figure.add_subplot(cells[2 * row + 1, column]), rows, not column)
        if envs[1:]:
            axes = figure.add_subplot(cells[-1, :], title="All envs")
            _draw_differences(axes, frame[:count], True)
        figure.legend(
            list(lines.values()),
            [labels[order] for order in lines],
            title="Lines: interquartile mean. Bands: range of the seeds. Bars: 95% interval.",
            loc="outside lower center",
            frameon=False,
        )
    return figure


def _draw_curves(axes: "Axes", terms: Terms, env: str) -> dict[int, Any]:
    """Draw each winner on the seeds and up to the step that count. Returns its line, by order."""
    column, lines = terms.spec_for(terms.entries[-1]).training_column, {}
    axes.set(title=printable(env), xlabel="env steps", ylabel=f"{printable(column)} in training")
    axes.ticklabel_format(axis="x", scilimits=(-3, 4))
    for order, entry in enumerate(terms.entries):
        runs = terms.winners_runs(entry, env)
        history = entry.results.history_of(runs)
        end = min(runs["compared_steps"].max(), terms.cuts.get(env, np.inf))
        if column in history and (curve := band_of(history, column, "steps", end)):
            lines[order] = draw_band(axes, curve, order)
    return lines


def _draw_differences(axes: "Axes", rows: pd.DataFrame, with_labels: bool) -> None:
    *others, baseline = rows.to_dict("records")
    axes.axvline(0, color=COLOURS[len(others) % len(COLOURS)], lw=1)
    for order, row in enumerate(others):
        value, *ends = (row[name] for name in DIFFERENCE)
        colour = COLOURS[order % len(COLOURS)]
        axes.plot(ends, [order, order], "|-", color=colour)
        axes.plot(value, order, "o", color=colour, ms=5)
    labels = [_shortened(row["label"]) if with_labels else "" for row in others]
    axes.set_yticks(range(len(others)), labels)
    better = "" if baseline["higher_is_better"] else " (lower is better)"
    title = f"{printable(baseline['objective'])}, minus that of {_shortened(baseline['label'])}"
    axes.set(ylim=(len(others) - 0.5, -0.5), xlabel=textwrap.fill(title + better, 50))
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)


def _shortened(label: str) -> str:
    text = printable(label)
    return text if len(text) <= 20 else f"{text[:9]}…{text[-10:]}"
