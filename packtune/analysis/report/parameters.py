"""What a report says of each parameter: whether it matters, where it is good, and its edge."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import pandas as pd

from packtune.analysis.display import NO_SPREAD, Grid, cell, first_few, grid, ranges
from packtune.analysis.objectives.registry import objective_title
from packtune.analysis.report.labels import searched_cell
from packtune.analysis.results.effects import TOO_FEW, YES, effects
from packtune.analysis.results.loading import Results
from packtune.analysis.results.parameters import parameter_frame
from packtune.search_spaces.schema.axes import Axis


def _is_worth_a_table(results: Results, frame: pd.DataFrame) -> bool:
    return not effects(results).is_scarce and bool((frame["matters"] != TOO_FEW).any())


def parameter_table(results: Results) -> Iterator[tuple[str, Grid]]:
    if not _is_worth_a_table(results, frame := parameter_frame(results)):
        return
    found = effects(results)
    columns = {
        "parameter": [cell(name) for name in frame.index],
        "matters": list(frame["matters"]),
        "best": [searched_cell(found.best[n]) if n in found.best else "-" for n in frame.index],
        "good": [_good(results.spec.params[n], found.of[n].good) for n in frame.index],
        "importance": ["-" if pd.isna(each) else f"{each:.0%}" for each in frame["importance"]],
        "95% interval": list(map(_interval, frame.itertuples())),
    }
    title = "Each parameter"
    if set(columns["good"]) != {"-"}:
        loss = f"{cell(found.margin)} in {objective_title(results.spec)}"
        title += f". Put into the winner, a good value is predicted to lose up to about {loss}"
    yield title, grid(columns)


def _good(axis: Axis, values: Sequence[Any]) -> str:
    if axis.is_ordered and values[1:]:
        return ranges(values[:1], values[-1:])[0]
    return first_few(list(map(searched_cell, values))) or "-"


def _interval(row: Any) -> str:
    low, high = row.importance_low, row.importance_high
    if (low, high) == (0, 1):
        return "-"
    return f"{math.floor(100 * low)}% to {math.ceil(100 * high)}%" if low < 1 else NO_SPREAD


def parameter_remarks(results: Results) -> Iterator[str]:
    """A line for each range to widen, or one in place of the table if the runs are too few."""
    if results.why_no_winner or not len(frame := parameter_frame(results)):
        return
    for row in frame[frame["widened"].notna()].itertuples():
        end, way = ("top", "higher") if row.edge == "high" else ("bottom", "lower")
        yield (
            f"{row.Index} is best at the {end} of its range, and results still improve towards "
            f"it. To try {way} values, write under params: {row.widened}"
        )
    if _is_worth_a_table(results, frame):
        return
    is_shown = frame["matters"] == YES
    shown, unknown = list(frame.index[is_shown]), list(frame.index[~is_shown])
    but = f"; only {first_few(shown)} {'are' if shown[1:] else 'is'} shown to" if shown else ""
    if unknown:
        verb = "matter" if unknown[1:] else "matters"
        yield f"There are too few runs to tell how much {first_few(unknown)} {verb}{but}."
    else:
        yield f"There are too few runs to tell which values of {first_few(shown)} are good."
