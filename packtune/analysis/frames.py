"""Builds the `runs` and `history` data frames from run records."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import pandas as pd

from packtune.analysis.measures import MEASURES, measures
from packtune.search_spaces.configs import Config
from packtune.search_spaces.spec import Spec
from packtune.store.records import RunRecord

RUN_COLUMNS = [entry.name for entry in fields(RunRecord) if entry.name not in ("params", "history")]
_WHOLE = ("iteration", "steps", "episodes")
_TEXT = ("fingerprint", "returns_hash", "lengths_hash", "weights_hash")
_FLOATS = [
    "score",
    "pruned_at",
    "trial_seconds",
    "gpu_load",
    "peak_gpu_memory",
    "peak_host_memory",
    *MEASURES,
]


def hashable(value: Any) -> Any:
    """Turn lists into tuples, so that frames can be grouped by them."""
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def config_frame(configs: Iterable[Config]) -> pd.DataFrame:
    """A row for each config of a sweep that has yet to run."""
    return pd.DataFrame(
        {
            "config_id": config.config_id,
            "engine": config.engine.name,
            "skipped": config.refusals[0].reason if config.refusals else None,
        }
        | {name: hashable(value) for name, value in config.params.as_dict().items()}
        for config in configs
    )


def build_frames(spec: Spec, records: Iterable[RunRecord]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Build the `runs` frame, with a row per run, and `history`, with a row per iteration."""
    rows, curves = [], []
    for record in records:
        curve = {
            column: np.array(values, object if column in _TEXT else float)
            for column, values in record.history.items()
        }
        curves.append(curve)
        row = {column: hashable(getattr(record, column)) for column in RUN_COLUMNS}
        params = {name: hashable(value) for name, value in record.params.items()}
        rows.append(row | measures(spec, curve, record.pruned_at) | params)
    runs = pd.DataFrame(rows, columns=None if rows else [*RUN_COLUMNS, *MEASURES, *spec.params])
    # The copy joins the columns that `astype` has split, or pandas warns at the next new one.
    runs = runs.astype(dict.fromkeys(_FLOATS, float)).copy()
    held_out = ~runs["seed"].isin(spec.seeds).astype(bool)
    speed = runs["steps"].astype(float) / runs["trial_seconds"].where(runs["trial_seconds"] > 0)
    runs = runs.assign(held_out=held_out, steps_per_second=speed)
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
