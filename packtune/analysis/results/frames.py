"""Builds the `runs` and `history` data frames from run records."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.measures import (
    BROKEN,
    MEASURES,
    History,
    has_own_cost,
    has_reached,
    measures,
    until_stop,
)
from packtune.analysis.results.budgets import Row, extensions, pauses, steps_in_the_time
from packtune.analysis.results.rated import current_ratings, with_ratings
from packtune.hyperparameters.parameter import with_prefix
from packtune.search_spaces.configs import Config
from packtune.search_spaces.schema.metrics import MAX_METRICS, METRICS_PREFIX, Metric
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.records import RunRecord, stored_key
from packtune.store.tournament import Tournament

_NO_COLUMNS = ("evaluations", "ended_under", "pace", "flags", "choices", "params", "history")
RUN_COLUMNS = {stored_key(f.name): f.name for f in fields(RunRecord) if f.name not in _NO_COLUMNS}
"""The columns of `runs` that come straight from a record, each with the name of its field."""
_WHOLE = ("iteration", "steps", "episodes")
_TEXT = ("fingerprint", "returns_hash", "lengths_hash", "weights_hash")
_FLOATS = ["score", "pruned_at", "paused_at", "extended_to", "trial_seconds", "gpu_load"]
_FLOATS += ["peak_gpu_memory", "peak_host_memory", *MEASURES]


class _Mapping(dict[str, Any]):
    """A mapping in a frame's cell, such as `agents`. Unlike a dict, it hashes and sorts."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))

    def __lt__(self, other: Any) -> bool:
        return repr(self) < repr(other)


def hashable(value: Any) -> Any:
    """Turn lists into tuples, so that frames can be grouped by them."""
    return tuple(map(hashable, value)) if isinstance(value, list) else value


def _cells(settings: dict[str, Any]) -> dict[str, Any]:
    return {n: _Mapping(v) if isinstance(v, dict) else hashable(v) for n, v in settings.items()}


def config_frame(configs: Iterable[Config]) -> pd.DataFrame:
    """The frame that `expand` returns. A stored sweep's `configs` is in ranking/configs.py."""
    return pd.DataFrame(
        {
            "config_id": config.config_id,
            "engine": config.engine.name,
            "skipped": config.refusals[0].reason if config.refusals else None,
        }
        | _cells(config.as_dict())
        for config in configs
    )


class Frames(NamedTuple):
    """The data frames that are built from a sweep's records.

    `at_budget` is `runs` as if no run had been extended. `ranked` is what the ranking uses: as
    `runs`, but a run that broke only in its extension counts as finished. `settings` holds each
    config's non-default parameters on each env. `spec` also lists the metrics that a user's trainer
    reported unasked.
    """

    runs: pd.DataFrame
    history: pd.DataFrame
    at_budget: pd.DataFrame
    ranked: pd.DataFrame
    settings: dict[str, dict[str, dict[str, Any]]]
    spec: Spec


def build_frames(
    spec: Spec, records: Iterable[RunRecord], tournament: Tournament | None = None
) -> Frames:
    """Build the `runs` frame, with a row per run, and `history`, with a row per iteration."""
    rows, curves, evaluations, paces, seeds = [], [], [], [], set(spec.seeds)
    settings: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict)
    is_flag: dict[str, bool] = {}
    groups: dict[str, None] = {}
    for record in records:
        env, algorithm = record.env or spec.envs[0], record.algorithm or spec.algorithm
        history = record.history.items()
        curves.append({n: np.array(each, object if n in _TEXT else float) for n, each in history})
        evaluations.append(record.evaluations)
        for name, curve in with_prefix(curves[-1], METRICS_PREFIX).items():
            if np.isfinite(curve).any():
                is_flag[name] = is_flag.get(name, True) and name in record.flags
        if record.params.get("agents") and spec.trainer_kind.builds_envs:
            groups |= dict.fromkeys(with_prefix(curves[-1], METRICS_PREFIX))
        paces.append(record.pace)
        row = {column: hashable(getattr(record, name)) for column, name in RUN_COLUMNS.items()}
        row |= {"env": env, "algorithm": algorithm, "held_out": record.seed not in seeds}
        values = record.params | record.choices
        rows.append(row | _cells(values))
        if env not in settings[record.config_id]:
            usual = spec.class_of(algorithm).defaults()
            own = {n: each for n, each in values.items() if n not in usual or usual[n] != each}
            settings[record.config_id][env] = own
    spec = _with_reported_metrics(spec, curves) if spec.trainer_kind.adds_metrics else spec
    returns = tuple(name for name in groups if all(each.name != name for each in spec.metrics))
    spec = replace(spec, flags=frozenset(filter(is_flag.get, is_flag)), groups=returns)
    longer, survived = _measure(spec, rows, curves, evaluations, paces)
    runs = _runs(spec, rows)
    iterations, frames = _history(runs, curves), [_sorted(runs)] * 3
    if longer or survived:
        within = {index: {"status": "finished"} for index in survived}
        frames = [
            _sorted(_runs(spec, [row | changes.get(index, {}) for index, row in enumerate(rows)]))
            for changes in (longer, within, within | longer)
        ]
    built = Frames(frames[0], iterations, frames[1], frames[2], dict(settings), spec)
    return _rated(built, tournament or Tournament()) if spec.self_play else built


def _rated(frames: Frames, tournament: Tournament) -> Frames:
    """Add each run's `rating`. A run that broke in its extension keeps the one from before."""
    found = current_ratings(tournament, frames.runs)
    latest, before = found or ({}, {})
    runs = at_budget = ranked = with_ratings(frames.runs, latest)
    if frames.at_budget is not frames.runs:
        survivors = frames.runs["run_id"][frames.runs["status"] != frames.ranked["status"]]
        kept = {run_id: before[run_id] for run_id in survivors if run_id in before}
        at_budget = with_ratings(frames.at_budget, before)
        ranked = with_ratings(frames.ranked, latest | kept)
    spec = replace(frames.spec, is_rated=found is not None)
    return frames._replace(runs=runs, at_budget=at_budget, ranked=ranked, spec=spec)


def _with_reported_metrics(spec: Spec, curves: Sequence[History]) -> Spec:
    found = (Metric(name) for curve in curves for name in with_prefix(curve, METRICS_PREFIX))
    return replace(spec, metrics=list(dict.fromkeys([*spec.all_metrics, *found]))[:MAX_METRICS])


def _sorted(runs: pd.DataFrame) -> pd.DataFrame:
    return runs.sort_values(["config_id", "seed", "env", "rerun"], ignore_index=True)


def _measure(
    spec: Spec,
    rows: list[Row],
    curves: Sequence[History],
    evaluations: Sequence[list[Any]],
    paces: Sequence[Row],
) -> tuple[dict[int, Row], list[int]]:
    """Add each run's measures at the spec's budget to its row.

    Returns each extended row's measures at its longer budget, and the rows that broke only there.
    """
    extended, paused, longer, survived = extensions(spec, rows), pauses(spec, rows), {}, []
    specs = {n: replace(spec, stop=spec.stop.extended_to(n)) for n in set(extended.values())}
    histories, ends = [], []
    for row, curve in zip(rows, curves, strict=True):
        row["paused_at"] = None if row["held_out"] else paused.get(row["config_id"])
        histories.append(until_stop(spec.stop, curve) if row["extended_to"] else curve)
        ends.append(int(np.max(histories[-1].get("steps", ()), initial=0)))
    timed = steps_in_the_time(spec, rows, ends)
    for index, (row, curve, evaluated) in enumerate(zip(rows, curves, evaluations, strict=True)):
        pause, history = row["paused_at"], {} if row["paused_at"] == 0 else histories[index]
        # An evaluation is of the last weights, so it says nothing of an earlier pause.
        counted = evaluated if pause is None or pause >= ends[index] else ()
        own = {"cost": row.get("cost")} if has_own_cost(spec) else {}
        cut, pace = timed.get(index, pause), paces[index]
        row |= measures(spec, history, counted, row["pruned_at"], cut, pace) | own
        if row["extended_to"] and row["status"] in BROKEN and has_reached(spec.stop, curve):
            survived.append(index)
        row["extended_to"] = None
        if steps := extended.get((row["config_id"], row["held_out"])):
            longer[index] = measures(specs[steps], curve, evaluated, pace=pace) | own
            longer[index]["extended_to"] = steps
    return longer, survived


def _runs(spec: Spec, rows: list[Row]) -> pd.DataFrame:
    floats = [name for name in (*_FLOATS, *spec.result_columns) if name not in spec.params]
    flags = {"held_out": bool, "ended_early": bool}
    if_empty = dict.fromkeys([*RUN_COLUMNS, "held_out", *floats, *spec.params])
    runs = pd.DataFrame(rows, columns=None if rows else list(if_empty))
    # The copy joins the columns that `astype` has split, or pandas warns at the next new one.
    runs = runs.astype(dict.fromkeys(floats, float) | flags).copy()
    speed = runs["steps"].astype(float) / runs["trial_seconds"].where(runs["trial_seconds"] > 0)
    runs = runs.assign(steps_per_second=speed, **{n: None for n in spec.searched if n not in runs})
    for column in ("started", "ended"):
        runs[column] = pd.to_datetime(runs[column].astype(float), unit="s", utc=True)
    return runs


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
