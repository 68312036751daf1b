"""The report's charts, as Plotly's JSON."""

import html
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.comparisons import importances
from packtune.analysis.display import cell
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.statistics import iqm
from packtune.analysis.sweep import Sweep

Figure = dict[str, Any]
# Okabe and Ito's colours, which stay apart under colour blindness.
COLOURS = [
    (0, 114, 178),
    (213, 94, 0),
    (0, 158, 115),
    (204, 121, 167),
    (230, 159, 0),
    (86, 180, 233),
]
_CURVE_POINTS = 120


def _text(value: Any) -> str:
    """Format a value as a label, escaped: Plotly reads HTML tags in labels, and %{...} in some."""
    return html.escape(cell(value), quote=False).replace("%{", "% {")


def _colour(index: int, opacity: float = 1.0) -> str:
    return "rgba({}, {}, {}, {})".format(*COLOURS[index % len(COLOURS)], opacity)


def _axis(title: str, **more: Any) -> dict[str, Any]:
    return {"title": {"text": _text(title)}, "automargin": True, "zeroline": False} | more


def _scored(sweep: Sweep) -> pd.DataFrame:
    return sweep.configs[sweep.configs["score"].notna()]


def _outcome(sweep: Sweep, configs: pd.DataFrame) -> tuple[str, pd.Series]:
    """The objective's axis title, and each config's value of it with its natural sign."""
    objective = objective_of(sweep._spec)
    return objective.label, configs["objective"] * objective.sign


def learning_curves(sweep: Sweep) -> Figure:
    """Plot score over steps for the best configs: the seeds' interquartile mean and their range.

    A run that has ended is held at its last score.
    """
    runs = sweep.runs[(sweep.runs["rerun"] == 0) & ~sweep.runs["held_out"]]
    top = _scored(sweep)[: len(COLOURS)]
    history = sweep.history[(sweep.history["rerun"] == 0) & sweep.history["score"].notna()]
    traces = []
    for index, config in enumerate(top.to_dict("records")):
        own = history[
            history["run_id"].isin(runs["run_id"][runs["config_id"] == config["config_id"]])
        ]
        steps = np.linspace(own["steps"].min(), own["steps"].max(), _CURVE_POINTS).round()
        curves = np.array(
            [np.interp(steps, c["steps"], c["score"]) for _, c in own.groupby("run_id")]
        )
        settings = [f"{name} {cell(config.get(name))}" for name in sweep._spec.searched[:3]]
        shared = {"type": "scatter", "mode": "lines", "legendgroup": config["config_id"]}
        band = {
            "x": np.concatenate([steps, steps[::-1]]),
            "y": np.concatenate([curves.min(axis=0), curves.max(axis=0)[::-1]]).round(4),
            "fill": "toself",
            "fillcolor": _colour(index, 0.13),
            "line": {"width": 0},
            "showlegend": False,
            "hoverinfo": "skip",
        }
        line = {"x": steps, "y": iqm(curves.T).round(4), "line": {"color": _colour(index)}}
        traces += [
            shared | band,
            shared | line | {"name": _text(f"{index + 1}. {', '.join(settings)}")},
        ]
    legend = {"orientation": "h", "y": -0.2}
    layout = {"xaxis": _axis("env steps"), "yaxis": _axis("score"), "legend": legend, "height": 440}
    return {"data": traces, "layout": layout}


def _is_numeric(values: pd.Series) -> bool:
    return values.dtype.kind in "if" and bool(values.notna().all())


def _is_logarithmic(values: pd.Series) -> bool:
    return bool(_is_numeric(values) and values.min() > 0 and values.max() / values.min() > 20)


def against_parameter(sweep: Sweep, name: str) -> Figure:
    """A scatter plot of each config's objective against one searched parameter."""
    configs, traces = _scored(sweep), []
    values = configs[name] if _is_numeric(configs[name]) else configs[name].map(_text)
    title, outcome = _outcome(sweep, configs)
    for index, pruned in enumerate((False, True)):
        chosen = (configs["status"] == "pruned") == pruned
        marker = {"color": _colour(index, 0.7), "symbol": "x" if pruned else "circle", "size": 8}
        points = {"x": values[chosen], "y": outcome[chosen], "text": configs["config_id"][chosen]}
        label = "pruned" if pruned else "trained in full"
        if chosen.any():
            traces.append(
                {"type": "scatter", "mode": "markers", "marker": marker, "name": label} | points
            )
    scale = "log" if _is_logarithmic(values) else "linear" if _is_numeric(values) else "category"
    layout = {"xaxis": _axis(name, type=scale, exponentformat="e"), "yaxis": _axis(title)}
    return {
        "data": traces,
        "layout": layout | {"height": 300, "legend": {"orientation": "h", "y": 1.15}},
    }


def parallel_coordinates(sweep: Sweep) -> Figure:
    """Plot each config as a line through its searched values and its objective.

    Drawn as plain lines: Plotly's own parallel coordinates need WebGL, which a remote desktop may
    lack.
    """
    configs = _scored(sweep)
    title, outcome = _outcome(sweep, configs)
    columns = {name: configs[name] for name in sweep._spec.searched} | {title: outcome}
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
    return {
        "data": traces,
        "layout": layout | {"height": 360, "legend": {"orientation": "h", "y": 1.12}},
    }


def importance_bars(sweep: Sweep) -> Figure:
    shares = importances(sweep).dropna()[::-1]
    bars = {"type": "bar", "orientation": "h", "x": shares, "y": [_text(n) for n in shares.index]}
    layout = {"xaxis": _axis("share of variance explained", range=[0, 1]), "yaxis": _axis("")}
    data = [bars | {"marker": {"color": _colour(0)}}] if len(shares) else []
    return {"data": data, "layout": layout | {"height": 90 + 30 * len(shares)}}


def timeline(sweep: Sweep) -> Figure:
    """Plot when each trial ran, as a bar on each card that it held.

    Trials that overlap get rows of their own.
    """
    runs = sweep.runs[sweep.runs["started"].notna()]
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
    for trial_id, trial in trials.sort_values("start").iterrows():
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
    return {"data": traces, "layout": layout | {"barmode": "overlay", "showlegend": False}}
