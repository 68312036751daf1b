"""Reads a spec's `metrics` from each step's `info`, and reduces them to a value per episode."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packtune.envs.failures import EnvMistake
from packtune.errors import short_repr
from packtune.search_spaces.schema.metrics import Metric

METRICS = "metrics"
"""The entry of `StepArrays.info` with a column for each metric. NaN where `info` had none."""
# For each `reduce`, the operation that joins two values, and its neutral element.
_JOINS: dict[str, tuple[np.ufunc, float]] = {
    "sum": (np.add, 0),
    "mean": (np.add, 0),
    "max": (np.maximum, -math.inf),
    "min": (np.minimum, math.inf),
}


def wanted_info(metrics: Sequence[Metric]) -> dict[str, np.ndarray]:
    """The entry of `EnvsWanted.info` that makes envs report these metrics."""
    return {METRICS: np.full(len(metrics), np.nan)} if metrics else {}


def _number(name: str, value: Any) -> float:
    if value is None:
        return math.nan
    if isinstance(value, int | float):
        return value
    with contextlib.suppress(TypeError, ValueError, RuntimeError):
        if (array := np.asarray(value)).size == 1 and array.dtype.kind in "biuf":
            return array.item()
    raise EnvMistake(
        f"the env's info has {short_repr(value)} under '{name}'; a metric should be one number "
        "or a flag"
    )


def read_metrics(metrics: Sequence[Metric], info: Mapping[str, Any]) -> list[float]:
    return [_number(each.name, info.get(each.name)) for each in metrics]


def read_vector_metrics(
    metrics: Sequence[Metric], info: Mapping[str, Any], out: np.ndarray
) -> None:
    """Fill [envs, metrics]. An env that has already reset has its last step under `final_info`."""
    out[:] = np.nan
    for source in (info, info.get("final_info")):
        if not isinstance(source, Mapping):
            continue
        if source is not info:
            out[np.asarray(info.get("_final_info", False))] = np.nan
        for column, name in enumerate(each.name for each in metrics):
            if name in source:
                values = source[name] if np.ndim(source[name]) else [source[name]] * len(out)
                given = np.flatnonzero(source.get(f"_{name}", [True] * len(out)))
                out[given, column] = [_number(name, values[env]) for env in given]


def new_totals(metrics: Sequence[Metric], *envs: int, is_known: bool = True) -> np.ndarray:
    """The running totals for `episode_values`, [*envs, metrics, 2]: a total and its step count.

    `is_known` is false where the episodes began before counting did. Those then get no value.
    """
    starts = [
        [_JOINS.get(each.reduce, (None, 0))[1] if is_known else np.nan, 0] for each in metrics
    ]
    return np.broadcast_to(
        np.reshape(starts, (-1, 2)).astype(float), (*envs, len(metrics), 2)
    ).copy()


def episode_values(
    metrics: Sequence[Metric],
    totals: np.ndarray,
    values: np.ndarray,
    done: np.ndarray,
    real: np.ndarray,
) -> dict[str, np.ndarray]:
    """Reduce a rollout's metrics to one value for each episode that ends in it, or NaN.

    Returns an array for each metric's name, ordered by run, then time, then env.
    `done` and `real` are [runs, steps, envs], and `values` has a further axis for the metrics.
    `totals` is from `new_totals`, for [runs, envs], and is brought up to date in place.
    """
    found, done = {}, done & real
    for column, metric in enumerate(metrics):
        default = np.nan if metric.default is None else metric.default
        own = np.where(np.isfinite(values[..., column]), values[..., column], default)
        if metric.reduce != "last":
            by_env = (each.swapaxes(1, 2) for each in (np.where(real, own, np.nan), done))
            own = _joined(metric, totals[:, :, column], *by_env).swapaxes(1, 2)
        found[metric.name] = own[done]
    return found


def _joined(metric: Metric, totals: np.ndarray, values: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Reduce one metric over each episode, and put the result at the episode's last step.

    Time is the last axis. Each env's steps get its earlier total before them and a neutral entry
    after them, so that every episode is a stretch that is not empty, as `reduceat` needs.
    """
    (join, neutral), is_given = _JOINS[metric.reduce], ~np.isnan(values)
    edge = np.ones((*done.shape[:2], 1), bool)
    starts = np.flatnonzero(np.concatenate([edge, ~edge, done], axis=2))
    is_over = np.append(starts[1:] % (done.shape[2] + 2) > 0, False)
    entries = totals[..., :1], np.where(is_given, values, neutral), edge * neutral
    joined = join.reduceat(np.concatenate(entries, axis=2).ravel(), starts)
    counts = np.add.reduceat(np.concatenate([totals[..., 1:], is_given, ~edge], 2).ravel(), starts)
    totals[:] = np.column_stack([joined, counts])[~is_over].reshape(totals.shape)
    divisors = np.maximum(counts, 1) if metric.reduce == "mean" else 1
    results = np.full(done.shape, np.nan)
    results[done] = np.where(counts > 0, joined / divisors, np.nan)[is_over]
    return results
