"""The page's fixed charts, as Plotly's JSON. Each entry of `CHARTS` is a section of the page."""

import html
import math
import textwrap
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.display import cell, plural
from packtune.analysis.objectives.registry import fitness_sign, objective_title
from packtune.analysis.report.curves import COLOURS
from packtune.analysis.report.front import axis_titles, front_points
from packtune.analysis.report.games import crosstable
from packtune.analysis.report.labels import short_labels
from packtune.analysis.report.schedules import winners_schedule
from packtune.analysis.results.alternatives import Alternatives
from packtune.analysis.results.comparisons import performance_profiles
from packtune.analysis.results.effects import effects
from packtune.analysis.results.importance import importance_table
from packtune.analysis.results.loading import Results
from packtune.store.tournament import RANDOM

Figure = dict[str, Any]
MOST_DRAWN = 1000
"""A chart draws a sample where there are more configs than this."""
_PROFILE_POINTS = 101
_LEGEND_LETTERS = 40
_MOST_PARAMETERS = 12
_MOST_NUMBERED = 15
_MOST_RIVALS, _RIVAL_LETTERS = 20, 18


def _text(value: Any) -> str:
    """Format a value as a label, escaped: Plotly reads HTML tags in labels, and %{...} in some."""
    return html.escape(cell(value), quote=False).replace("%{", "% {")


def _colour(index: int, opacity: float = 1.0) -> str:
    red, green, blue = bytes.fromhex(COLOURS[index % len(COLOURS)].removeprefix("#"))
    return f"rgba({red}, {green}, {blue}, {opacity})"


def _axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": _text(title)}, "automargin": True, "zeroline": False} | more


def _scored(results: Results) -> pd.DataFrame:
    """The configs to plot, best first, scored without any training that `extend` added."""
    configs = results.configs_at_budget
    configs = configs[configs["objective"].notna() & configs["paused_at"].isna()]
    best = MOST_DRAWN // 10
    return pd.concat([configs[:best], _sample(configs[best:], MOST_DRAWN - best)])


def _sample(rows: pd.DataFrame, most: int) -> pd.DataFrame:
    return rows[:: math.ceil(len(rows) / most) or 1]


def _outcome(results: Results, configs: pd.DataFrame) -> tuple[str, pd.Series]:
    """The objective's axis title, and each config's value of it with its natural sign."""
    return objective_title(results.spec), configs["objective"] * fitness_sign(results.spec)


def _has_results(results: Results) -> bool:
    return bool(results.configs["objective"].notna().any())


def _searched(results: Results) -> list[str]:
    """The parameters to plot results against. PBT's final values are not those it trained with."""
    return results.spec.searched if _has_results(results) and not results.has_schedules else []


def _front(results: Results) -> Iterator[Figure]:
    """Plot the first objective against the second, with the front as the steps that bound them."""
    spec = results.spec
    if not spec.second_objective or not len(points := front_points(results)):
        return
    labels = pd.Series(short_labels(spec, results.configs))

    def trace(rows: pd.DataFrame, name: str, **style: Any) -> Figure:
        hints = [_text(f"{row + 1}. {labels[row]}") for row in rows.index]
        places = {"x": rows["second"], "y": rows["first"], "hovertext": hints}
        return {"type": "scatter", "mode": "markers", "name": name} | places | style

    # From the best on the second objective, each step holds until the next config is affordable.
    front, beaten = points[points["on_front"]][::-1], points[~points["on_front"]]
    bars = {"array": front["high"] - front["first"], "arrayminus": front["first"] - front["low"]}
    traces = [
        trace(_sample(beaten, MOST_DRAWN), "beaten", marker={"color": "rgba(120, 120, 120, 0.5)"}),
        trace(
            front,
            "the front",
            mode="lines+markers" + ("+text" if len(front) <= _MOST_NUMBERED else ""),
            text=[f"{row + 1} " for row in front.index],
            textposition="top left",
            marker={"color": _colour(0), "size": 9},
            line={"color": _colour(0), "shape": "hv"},
            error_y=bars | {"color": _colour(0, 0.4), "thickness": 1.5, "width": 0},
        ),
    ]
    if not results.why_no_winner:
        chosen = Alternatives(results).chosen()
        rings = {"the best": 0, "as good as the best": chosen.row if chosen else None}
        for index, (name, row) in enumerate(rings.items(), start=1):
            ring = {
                "color": _colour(index),
                "size": 17,
                "symbol": "circle-open",
                "line": {"width": 2},
            }
            traces.append(trace(points[points.index == row], name, marker=ring))
    first, second = axis_titles(results)
    scale = {"type": "log", "tickformat": ",~g"} if spec.second_objective == "cost" else {}
    layout = {"xaxis": _axis(second, **scale), "yaxis": _axis(first)}
    layout |= {"legend": {"orientation": "h", "y": 1, "yanchor": "bottom"}}
    yield {"data": [each for each in traces if len(each["x"])], "layout": layout | {"height": 420}}


def _who_beats_whom(results: Results) -> Iterator[Figure]:
    if not results.spec.is_rated:
        return
    table = crosstable(results, _MOST_RIVALS)
    labels = short_labels(results.spec, results.configs.loc[table.rows])
    names = [f"{row + 1}. {label}" for row, label in zip(table.rows, labels, strict=True)]
    rows, columns, rivals = range(len(names)), range(len(names) + 1), [*names, "random play"]

    def hint(row: int, column: int) -> str:
        games = int(table.games[row, column])
        source = f"over {plural(games, 'game')}" if games else "expected from their ratings"
        lines = names[row], f"against {rivals[column]}", f"{table.cell(row, column)} {source}"
        wrapped = (part for line in lines for part in textwrap.wrap(line, _LEGEND_LETTERS))
        return "<br>".join(map(_text, wrapped))

    def ticks(texts: list[str], **more: Any) -> dict[str, Any]:
        cut = [t[: _RIVAL_LETTERS - 1] + "…" if len(t) > _RIVAL_LETTERS else t for t in texts]
        places = {"tickvals": list(range(len(cut))), "ticktext": list(map(_text, cut))}
        return places | {"showgrid": False} | more

    cells = [[table.cell(row, column) for column in columns] for row in rows]
    trace: Figure = {
        "type": "heatmap",
        "z": table.results,
        "text": [["" if each == "-" else each for each in row] for row in cells],
        "texttemplate": "%{text}",
        "hovertext": [[hint(row, column) for column in columns] for row in rows],
        "hoverinfo": "text",
        "colorscale": [[0, "#e89a5c"], [0.5, "#f4f6f9"], [1, "#62abd6"]],
        "textfont": {"color": "#1c2430"},
    }
    trace |= {"zmin": -1, "zmax": 1, "xgap": 2, "ygap": 2, "showscale": False, "hoverongaps": False}
    ranks = [*(str(row + 1) for row in table.rows), RANDOM]
    layout = {
        "xaxis": _axis("against rank", **ticks(ranks, side="top")),
        "yaxis": _axis("", **ticks(names, autorange="reversed")),
        "height": 130 + 34 * len(names),
    }
    yield {"data": [trace] if names else [], "layout": layout}


def _profiles(results: Results) -> Iterator[Figure]:
    spec, configs, traces = results.spec, results.configs, []
    if not spec.envs[1:] or not _has_results(results):
        return
    thresholds, found = performance_profiles(results, np.linspace(0, 1, _PROFILE_POINTS))
    leaders = configs[configs["config_id"].isin(list(found))]
    rows = zip(leaders.index, short_labels(spec, leaders), found.values(), strict=True)
    for index, (row, label, shares) in enumerate(rows):
        name = "<br>".join(map(_text, textwrap.wrap(f"{row + 1}. {label}", _LEGEND_LETTERS)))
        line = {"color": _colour(index), "shape": "hv"}
        traces.append({"mode": "lines", "x": thresholds, "y": shares, "name": name, "line": line})
    layout = {"xaxis": _axis(objective_title(spec)), "yaxis": _axis("share of runs above")}
    legend = {"x": 0, "y": -0.2, "yanchor": "top"}
    yield {"data": traces, "layout": layout | {"height": 440, "legend": legend}}


def _schedules(results: Results) -> Iterator[Figure]:
    """For each value that population-based training has varied, the winner's over its steps."""
    if not _has_results(results) or not (stretches := winners_schedule(results)):
        return
    steps = [*(each.from_step for each in stretches), results.configs["steps"][0]]
    for name in list(stretches[0].values)[:_MOST_PARAMETERS]:
        values = pd.Series([each.values[name] for each in [*stretches, stretches[-1]]])
        style = {"color": _colour(0), "shape": "hv"}
        line = {"mode": "lines", "x": steps, "y": values, "line": style}
        scale = "log" if _is_logarithmic(values) else "linear"
        axes = {"xaxis": _axis("env steps"), "yaxis": _axis(name, type=scale, exponentformat="e")}
        yield {"parameter": name, "data": [line], "layout": axes | {"height": 260}}


def _is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "if" and bool(values.notna().all())


def _is_logarithmic(values: pd.Series) -> bool:
    return bool(_is_numeric(values) and values.min() > 0 and values.max() / values.min() > 20)


def _against_parameters(results: Results) -> Iterator[Figure]:
    return (_against_parameter(results, name) for name in _searched(results)[:_MOST_PARAMETERS])


def _against_parameter(results: Results, name: str) -> Figure:
    """A scatter plot of each config's objective against one searched parameter."""
    configs, traces = _scored(results), []
    if configs[name].dtype.kind == "f" and len(results.spec.algorithms) > 1:
        configs = configs[configs[name].notna()]  # The others' algorithm does not have it.
    values = configs[name] if _is_numeric(configs[name]) else configs[name].map(_text)
    title, outcome = _outcome(results, configs)
    for index, pruned in enumerate((False, True)):
        chosen = (configs["status"] == "pruned") == pruned
        marker = {"color": _colour(index, 0.7), "symbol": "x" if pruned else "circle", "size": 8}
        points = {"x": values[chosen], "y": outcome[chosen], "text": configs["config_id"][chosen]}
        label = "pruned" if pruned else "trained in full"
        if chosen.any():
            trace = {"type": "scatter", "mode": "markers", "marker": marker, "name": label}
            traces.append(trace | points)
    traces += _effect(results, name, _is_numeric(values)) if traces else []
    scale = "log" if _is_logarithmic(values) else "linear" if _is_numeric(values) else "category"
    layout = {"xaxis": _axis(name, type=scale, exponentformat="e"), "yaxis": _axis(title)}
    legend = {"orientation": "h", "y": 1.15}
    return {"parameter": name, "data": traces, "layout": layout | {"height": 300, "legend": legend}}


def _effect(results: Results, name: str, is_numeric: bool) -> list[Figure]:
    """The line of a parameter's predicted effect, if that is known, with its good values marked."""
    if not (effect := effects(results).of.get(name)) or not effect.values:
        return []
    places = pd.Series(effect.values if is_numeric else list(map(_text, effect.values)))
    heights = np.array(effect.predicted) * fitness_sign(results.spec)
    is_good = np.array([each in effect.good for each in effect.values])
    ways = ("lines", "lines+markers") if is_numeric else ("markers", "markers")
    return [
        {"type": "scatter", "mode": mode, "name": label, "x": places[at], "y": heights[at]}
        | {"line": {"color": colour, "width": size}}
        | {"marker": {"color": colour, "size": size if is_numeric else 10, "symbol": "diamond"}}
        for label, mode, at, colour, size in [
            ("predicted", ways[0], np.ones_like(is_good), "#555", 1.5),
            ("good", ways[1], is_good, _colour(2), 5),
        ]
    ]


def _parallel_coordinates(results: Results) -> Iterator[Figure]:
    """Plot each config as a line through its searched values and its objective.

    These are plain lines, as Plotly's own chart needs WebGL, which a remote desktop may lack.
    """
    if not _searched(results) or not len(configs := _scored(results)):
        return
    title, outcome = _outcome(results, configs)
    columns = {name: configs[name] for name in results.spec.searched} | {title: outcome}
    heights, notes = [], []
    for position, values in enumerate(columns.values()):
        if _is_numeric(values):
            raw = np.log(values) if _is_logarithmic(values) else values
        else:
            raw = values.map(cell).rank(method="dense")
        height = ((raw - raw.min()) / (raw.max() - raw.min())).fillna(0.5)
        heights.append(height.to_numpy(float))
        ticks = height.drop_duplicates().sort_values().index
        crowded = len(ticks) > 6 or height[ticks].diff().min() < 0.08
        for row in ticks[[0, -1]] if crowded else ticks:
            label = {"text": _text(values[row]), "x": position, "y": height[row]}
            notes.append(label | {"showarrow": False, "bgcolor": "rgba(255, 255, 255, 0.85)"})
    lines, leading = np.array([*heights, np.full(len(configs), np.nan)]).T, -(-len(configs) // 10)
    traces = [
        {
            "type": "scatter",
            "mode": "lines",
            "name": name,
            "x": np.tile(np.arange(lines.shape[1]), len(part)),
            "y": part.ravel().round(4),
            "line": {"color": colour, "width": 1.5},
            "hoverinfo": "skip",
        }
        for name, part, colour in [
            ("the rest", lines[leading:], "rgba(120, 120, 120, 0.25)"),
            ("the best tenth", lines[:leading], _colour(0, 0.8)),
        ]
    ]
    across = {"tickvals": list(range(len(columns))), "ticktext": [_text(name) for name in columns]}
    across |= {"range": [-0.3, len(columns) - 0.7], "gridcolor": "#999"}
    layout = {"xaxis": _axis("", **across), "yaxis": {"visible": False}, "annotations": notes}
    legend = {"orientation": "h", "y": 1.12}
    yield {"data": traces, "layout": layout | {"height": 360, "legend": legend}}


def _importance_bars(results: Results) -> Iterator[Figure]:
    if not _searched(results):
        return
    shares = importance_table(results)["importance"].dropna()[::-1]
    bars = {"type": "bar", "orientation": "h", "x": shares, "y": [_text(n) for n in shares.index]}
    layout = {"xaxis": _axis("share of variance explained", range=[0, 1]), "yaxis": _axis("")}
    data = [bars | {"marker": {"color": _colour(0)}}] if len(shares) else []
    yield {"data": data, "layout": layout | {"height": 90 + 30 * len(shares)}}


def _timeline(results: Results) -> Iterator[Figure]:
    """Plot when each trial ran, as a bar on each card that it held. Overlaps get their own rows."""
    if not len(runs := results.runs[results.runs["started"].notna()]):
        return
    origin, bars = runs["started"].min(), []
    runs = runs.assign(
        ended=runs["ended"].fillna(runs["started"] + pd.to_timedelta(runs["seconds"], "s"))
    )
    trials = runs.groupby("trial_id").agg(
        start=("started", "min"),
        end=("ended", "max"),
        actors=("actors", "first"),
        runs=("seed", "size"),
    )
    nodes: dict[str, int] = {}
    free_from: dict[str, list[float]] = {}
    for trial_id, trial in _sample(trials.sort_values("start"), 4 * MOST_DRAWN).iterrows():
        start, end = ((trial[edge] - origin).total_seconds() for edge in ("start", "end"))
        held = {(a["node"], f"GPU {card}") for a in trial["actors"] for card in a["gpu_ids"]}
        for node, device in sorted(held) or [(a["node"], "CPU") for a in trial["actors"][:1]]:
            place = f"node {nodes.setdefault(node, len(nodes))}, {device}"
            rows = free_from.setdefault(place, [])
            row = next((i for i, free in enumerate(rows) if free <= start), len(rows))
            rows[row : row + 1] = [end]
            bars.append((place, row, start, end - start, f"trial {trial_id}: {trial['runs']} runs"))
    frame, traces = pd.DataFrame(bars, columns=["place", "row", "start", "length", "text"]), []
    for index, (place, own) in enumerate(frame.sort_values("row").groupby("place")):
        traces.append(
            {
                "type": "bar",
                "orientation": "h",
                "y": [f"{_text(place)} #{row + 1}" for row in own["row"]],
                "base": own["start"],
                "x": own["length"],
                "hovertext": [_text(text) for text in own["text"]],
                "marker": {"color": _colour(index, 0.8), "line": {"color": "white", "width": 1}},
            }
        )
    height = min(100 + 22 * sum(map(len, free_from.values())), 1200)
    layout = {"xaxis": _axis("seconds"), "yaxis": _axis("", autorange="reversed"), "height": height}
    yield {"data": traces, "layout": layout | {"barmode": "overlay", "showlegend": False}}


class Section(NamedTuple):
    """A part of the page. It is left out where `figures` yields none with data."""

    figures: Callable[[Results], Iterator[Figure]]
    title: str
    note: str
    samples_configs: bool = False


CHARTS = {
    "games": Section(
        _who_beats_whom,
        "Who beats whom",
        f"The mean result of each row's config against each column's, from -1 to 1, for up to "
        f"{_MOST_RIVALS} of the best. A value in brackets is what the ratings expect of two that "
        "did not meet.",
    ),
    "front": Section(
        _front,
        "One objective against the other",
        "A point for each sound config. Those on the front have their rank, and any 95% interval.",
        samples_configs=True,
    ),
    "profiles": Section(
        _profiles,
        "Performance profiles",
        "For the leading configs, the share of runs above each normalised value, over all envs.",
    ),
    "schedule": Section(_schedules, "The winner's schedule", "The values with which it trained."),
    "parameters": Section(
        _against_parameters,
        "Result against each parameter",
        "A point for each config that has a result, at the spec's own budget. A prediction has the "
        "other parameters at the winner's values.",
        samples_configs=True,
    ),
    "parallel": Section(
        _parallel_coordinates,
        "Parallel coordinates",
        "A line for each config.",
        samples_configs=True,
    ),
    "importances": Section(
        _importance_bars,
        "Importances",
        "What each parameter alone explains of the runs' results, over its whole range. The rest "
        "is seed noise and interactions.",
    ),
    "timeline": Section(
        _timeline, "Trials on each card", "Each run is shown in the last trial that trained it."
    ),
}
