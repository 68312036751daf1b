"""Builds the data that page.js reads: every config, every run, and their thinned curves."""

import base64
import json
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.display import numbers, printable
from packtune.analysis.measures import is_broken
from packtune.analysis.objectives.registry import objective_of
from packtune.analysis.report import summary
from packtune.analysis.report.curves import plottable_columns
from packtune.analysis.report.labels import distinct_cells, short_labels
from packtune.analysis.report.schedules import schedule_comments
from packtune.analysis.results.config_specs import ConfigSpecs
from packtune.analysis.results.loading import Results
from packtune.search_spaces.schema.spec import Spec

CURVE_BYTES = 11_000_000
"""The room for curves in the page. The more runs there are, the fewer points each keeps."""
_MOST_POINTS, _FEWEST_POINTS, _LEADING_RUNS = 300, 2, 200
_MISSING = 2**16 - 1
_MOST_OPTIONS = 12


def page_data(results: Results) -> dict[str, Any]:
    spec, configs = results.spec, results.configs
    ranks = pd.Series(configs.index, configs["config_id"])
    runs = results.originals[results.originals["config_id"].isin(ranks.index)]
    runs = runs.assign(rank=runs["config_id"].map(ranks)).sort_values("rank", kind="stable")
    header, rows = summary.ranking(results)
    causes, texts = pd.factorize(runs["error"])
    return {
        "name": spec.name,
        "envs": list(map(printable, spec.envs)),
        "header": header,
        "rows": rows,
        "labels": short_labels(spec, configs),
        "statuses": configs["status"].tolist(),
        "filters": [_filter(name, configs[name]) for name in spec.searched],
        "specs": _specs(results),
        "causes": list(map(printable, texts)),
        "runs": {
            "config": runs["rank"].tolist(),
            "env": runs["env"].map(spec.envs.index).tolist(),
            "cause": causes.tolist(),
            **{name: runs[name].tolist() for name in ("seed", "held_out", "status", "steps")},
        },
        "results": _run_values(results, runs),
        "curves": _curves(results, runs),
    }


def _run_values(results: Results, runs: pd.DataFrame) -> dict[str, list[str]]:
    """By their titles: each run's value of the objective, and its last score if that differs."""
    objective, ranked = objective_of(results.spec), results.frames.ranked
    values = np.where(is_broken(ranked), np.nan, objective.values(results.spec, ranked))
    counted, last = numbers(pd.Series(values, ranked.index)[runs.index]), numbers(runs["score"])
    shown = {printable(objective.label): counted}
    return shown if last == counted else shown | {"score at last iteration": last}


def _filter(name: str, values: pd.Series) -> dict[str, Any]:
    """The page's filter for a searched parameter: a range for many numbers, or else options."""
    if values.dtype.kind in "if" and values.nunique() > _MOST_OPTIONS:
        return {"name": printable(name), "values": values.tolist()}
    codes, options = pd.factorize(pd.Series(distinct_cells(values.tolist())))
    return {"name": printable(name), "values": codes.tolist(), "options": list(options)}


def _specs(results: Results) -> dict[str, Any]:
    """Each config's spec as lines of YAML by key, given as changes to one of a few `bases`.

    A member of a population has the sweep's own spec, after `schedules` of its own.
    """
    specs, unset = ConfigSpecs(results), Spec().written()
    is_population = results.has_schedules
    bases: dict[tuple[str, ...], tuple[int, dict[str, Any]]] = {}
    changes = []
    for config_id in results.configs["config_id"]:
        written = results.spec.written() if is_population else specs.of(config_id)
        params = {f"  {name}": value for name, value in written.pop("params").items()}
        entries = {key: each for key, each in written.items() if each != unset.get(key, {})}
        entries |= {"params": ..., **params}
        index, base = bases.setdefault(tuple(entries), (len(bases), entries))
        own = {key: each for key, each in entries.items() if repr(each) != repr(base[key])}
        changes.append([index, _lines(own, unset)])
    return {
        "bases": [_lines(base, unset) for _, base in bases.values()],
        "changes": changes,
        "schedules": schedule_comments(results) if is_population else None,
    }


def _lines(entries: dict[str, Any], unset: dict[str, Any]) -> dict[str, str]:
    """Write each entry's value as JSON, which is YAML too. A section leaves out its defaults."""

    def text(key: str, value: Any) -> str:
        if isinstance(usual := unset.get(key), dict) and isinstance(value, dict):
            value = {name: each for name, each in value.items() if usual.get(name, ...) != each}
        return "" if value is ... else " " + json.dumps(value, ensure_ascii=False)

    return {key: text(key, value) for key, value in entries.items()}


def _curves(results: Results, runs: pd.DataFrame) -> dict[str, Any]:
    """Encode each column of history as 16-bit numbers between each run's lowest and highest value.

    A run keeps evenly spaced points, and its first and last. A column with gaps, such as an
    evaluation's, gives at each point its latest value since the point before.
    """
    history = results.history[results.history["rerun"] == 0]
    names = ["steps", "seconds", *plottable_columns(results)]
    positions = history.groupby("run_id").indices
    # Two bytes a value, in base64, and four values' worth for each run's ends.
    share = int(CURVE_BYTES * 3 / 8 / len(names) / (len(runs) + _LEADING_RUNS * 4)) - 4
    picks, firsts = [], []
    for index, run_id in enumerate(runs["run_id"]):
        own = positions.get(run_id, np.empty(0, int))
        most = max(share, _FEWEST_POINTS) * (5 if index < _LEADING_RUNS else 1)
        kept = np.linspace(0, len(own) - 1, min(len(own), most, _MOST_POINTS)).round().astype(int)
        picks.append(own[kept])
        firsts.append(np.append(own[:1], own[kept[:-1]] + 1))
    counts = np.array(list(map(len, picks)), int)
    rows, since = (np.concatenate([np.empty(0, int), *each]) for each in (picks, firsts))
    columns = {}
    for name in names:
        values = history[name].to_numpy(float)
        finite = np.where(np.isfinite(values), np.arange(len(values)), -1)
        latest = np.maximum.accumulate(finite)[rows]
        kept_values = np.where(latest >= since, values[latest], np.nan)
        columns[printable(name)] = _quantised(kept_values, counts)
    return {"counts": counts.tolist(), "columns": columns, "names": list(columns)}


def _quantised(values: np.ndarray, counts: np.ndarray) -> dict[str, str]:
    owners = np.repeat(np.arange(len(counts)), counts)
    ends = pd.Series(values).groupby(owners).agg(["min", "max"]).reindex(range(len(counts)))
    with np.errstate(all="ignore"):
        low, high = ends.to_numpy(float).T
        scaled = np.nan_to_num((values - low[owners]) / (high - low)[owners]) * (_MISSING - 1)
        arrays = {
            "ends": ends.to_numpy().astype("<f4"),
            "points": np.where(np.isnan(values), _MISSING, scaled.round()).astype("<u2"),
        }
    return {name: base64.b64encode(each.tobytes()).decode() for name, each in arrays.items()}
