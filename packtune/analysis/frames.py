"""Run records -> the `runs` and `history` frames."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.records import RunRecord
from packtune.search_spaces.spec import Spec

RUN_COLUMNS = [entry.name for entry in fields(RunRecord) if entry.name not in ("params", "history")]
_MEASURES = ["steps_per_second", "auc", "steps_to_target", "seconds_to_target"]
_WHOLE = ("iteration", "steps", "episodes")
_TEXT = ("fingerprint", "returns_hash", "lengths_hash", "weights_hash")
_FLOATS = ["score", "gpu_load", "peak_gpu_memory", "peak_host_memory", *_MEASURES]


def target_of(spec: Spec) -> float | None:
    """The reward that 'steps to target' refers to."""
    if spec.stop.reward is not None or not spec.checks.reward:
        return spec.stop.reward
    return spec.checks.reward.target


def measures(spec: Spec, history: dict[str, Any]) -> dict[str, float]:
    """What a run's learning curve says beyond its last point.

    `auc` is the mean of the score over steps. A run that stopped at its reward is held at its
    last score up to the step budget, so that stopping early costs it nothing.
    """
    found = dict.fromkeys(_MEASURES, np.nan)
    if not len(history.get("steps", ())):
        return found
    steps, seconds, scores, episodes = (
        np.asarray(history[column], float) for column in ("steps", "seconds", "score", "episodes")
    )
    found["steps_per_second"] = steps[-1] / max(seconds[-1], 1e-9)
    target = target_of(spec)
    met = (episodes >= spec.stop.window) & (scores >= (np.inf if target is None else target))
    if met.any():
        found["steps_to_target"], found["seconds_to_target"] = steps[met][0], seconds[met][0]
    widths, scored = np.diff(steps, prepend=0), np.isfinite(scores)
    if met[-1] and spec.stop.reward is not None:
        widths[-1] += max((spec.stop.steps or 0) - steps[-1], 0)
    if widths[scored].sum():
        found["auc"] = float(np.average(scores[scored], weights=widths[scored]))
    return found


def hashable(value: Any) -> Any:
    """Lists become tuples, so that frames can be grouped by them."""
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def build_frames(spec: Spec, records: Iterable[RunRecord]) -> tuple[pd.DataFrame, pd.DataFrame]:
    rows, curves = [], []
    for record in records:
        curve = {
            column: np.array(values, object if column in _TEXT else float)
            for column, values in record.history.items()
        }
        curves.append(curve)
        row = {column: hashable(getattr(record, column)) for column in RUN_COLUMNS}
        params = {name: hashable(value) for name, value in record.params.items()}
        rows.append(row | measures(spec, curve) | params)
    runs = pd.DataFrame(rows, columns=None if rows else [*RUN_COLUMNS, *_MEASURES, *spec.params])
    runs = runs.astype(dict.fromkeys(_FLOATS, float))
    for column in ("started", "ended"):
        runs[column] = pd.to_datetime(runs[column].astype(float), unit="s", utc=True)
    history = _history(runs, curves)
    return runs.sort_values(["config_id", "seed", "rerun"], ignore_index=True), history


def _history(runs: pd.DataFrame, curves: list[dict[str, np.ndarray]]) -> pd.DataFrame:
    lengths = runs["iterations"].to_numpy(int)
    ends = lengths.cumsum()
    data = {key: runs[key].array.repeat(lengths) for key in ("run_id", "rerun")}
    names = [*_WHOLE, "score", "seconds", *_TEXT, *(name for curve in curves for name in curve)]
    for name in dict.fromkeys(names):
        column = np.full(lengths.sum(), np.nan, object if name in _TEXT else float)
        for curve, end, length in zip(curves, ends, lengths, strict=True):
            if name in curve:
                column[end - length : end] = curve.pop(name)
        data[name] = column.astype(int) if name in _WHOLE else column
    return pd.DataFrame(data, copy=False)
