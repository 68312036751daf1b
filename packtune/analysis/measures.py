"""Reduces a run's learning curve to the numbers that it is ranked by, such as its area."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packtune.resources.run_time import Pace
from packtune.search_spaces.schema.sections import Stop
from packtune.search_spaces.schema.spec import Spec
from packtune.store.runs.records import RunRecord, find_evaluation
from packtune.store.runs.scores import Progress, has_enough_episodes, meets_stop

MEASURES = [
    *("compared_score", "compared_steps", "auc"),
    *("steps_to_target", "seconds_to_target", "lowest_score", "worst_seen", "cost"),
]
BROKEN = ("diverged", "failed")
History = Mapping[str, Any]
_CURVE = ("steps", "seconds", "score", "episodes")


def cut_at(curve: np.ndarray, step: int) -> np.ndarray:
    """End a curve exactly at a step. Its first row holds the steps, and each column is a point.

    The last point lies on the line between the iterations on either side. That gives the run no
    unearned credit, since a batch's episodes are played by the policy from before that batch.
    """
    crossing = int(np.searchsorted(curve[0], step))
    if crossing == curve.shape[1]:
        return curve
    after = curve[:, crossing]
    start = np.array([0, 0, np.nan, 0, *[np.nan] * (len(curve) - len(_CURVE))])
    before = curve[:, crossing - 1] if crossing else start
    point = after + (before - after) * (after[0] - step) / (after[0] - before[0])
    point[0] = step
    return np.column_stack([curve[:, :crossing], np.where(np.isnan(point), after, point)])


def has_own_cost(spec: Spec) -> bool:
    """Whether the frames' `cost` is a parameter of a user's own trainer, and so no time at all.

    Such a parameter cannot get a prefix as `params.steps` does, since stored ids hash its name.
    """
    return "cost" in spec.params


def measures(
    spec: Spec,
    history: History,
    evaluations: Sequence[dict[str, Any]] = (),
    rung: int | None = None,
    cut: int | None = None,
    pace: Mapping[str, Any] | None = None,
) -> dict[str, float]:
    """Compute one run's `MEASURES`, final metrics and evaluation; NaN for those that it lacks.

    The history counts only up to the step `cut`. Where batch sizes differ, that is by default
    `stop.steps`, or the run's `rung`. An evaluation is that of the history's last weights.

    `auc` is the mean of the score over steps. A run that stopped at its reward is held there up to
    the step budget, so that stopping early costs it nothing, and overshooting earns it nothing.

    `cost` follows from the record's `pace`. It is that of the whole budget, however far the run has
    come, unless the run stopped at its reward.
    """
    found = dict.fromkeys([*MEASURES, *spec.result_columns], np.nan) | {"compared_steps": 0.0}
    found["cost"] = Pace(**pace).cost(spec.stop) if pace else np.nan
    if not len(history.get("steps", ())):
        return found
    if evaluations:
        entry = find_evaluation(evaluations, history["fingerprint"][-1], spec.evaluation_id)
        values = entry["values"].items() if entry else ()
        found |= {name: value for name, value in values if value is not None}
    metrics = [each.column for each in spec.all_metrics if each.column in history]
    curve = np.array([history[column] for column in (*_CURVE, *metrics)], float)
    if cut := cut or ((rung or spec.stop.steps) if spec.searches_batch_size else None):
        curve = cut_at(curve, cut)
    found |= dict(zip(metrics, curve[len(_CURVE) :, -1].tolist(), strict=True))
    steps, seconds, scores, episodes = curve[: len(_CURVE)]
    seen = dict(zip((*_CURVE, *metrics), curve, strict=True)).get(spec.training_column, np.nan)
    worst = np.fmax if spec.search.directions[0] == "min" else np.fmin
    found["worst_seen"] = float(worst.reduce(np.ravel(seen)))
    found["compared_score"], found["compared_steps"] = scores[-1], steps[-1]
    # A user's own trainer may have no budget but its own end.
    stop = spec.stop if spec.stop.has_budget else spec.stop.extended_to(max(int(steps[-1]), 1))
    met = np.zeros(len(steps), bool)
    if spec.target is not None:
        has_enough = has_enough_episodes(stop, episodes, steps, np.arange(len(steps)) + 1, seconds)
        met = (scores >= spec.target) & has_enough
    if met.any():
        found["steps_to_target"], found["seconds_to_target"] = steps[met][0], seconds[met][0]
        if pace and spec.stop.reward is not None:
            found["cost"] = Pace(**pace).cost(spec.stop, found["steps_to_target"])
    widths, scored = np.diff(steps, prepend=0), np.isfinite(scores)
    if met[-1] and spec.stop.reward is not None:
        widths[-1] += max((spec.stop.steps or 0) - steps[-1], 0)
        if not spec.has_first_defaults:
            scores = np.append(scores[:-1], spec.stop.reward)
    if widths[scored].sum():
        found["auc"] = float(widths[scored] @ scores[scored] / widths[scored].sum())
        found["lowest_score"] = float(scores[scored].min())
    return found


def _rows_at(stop: Stop, history: History) -> np.ndarray:
    """The indices of the iterations of a history at which a stop condition holds."""
    if not len(history.get("steps", ())):
        return np.empty(0, int)
    steps, seconds, scores, episodes = np.array([history[name] for name in _CURVE], float)
    progress = Progress(np.arange(len(steps)) + 1, steps, seconds, episodes, scores)
    return np.flatnonzero(meets_stop(stop, progress))


def has_reached(stop: Stop, history: History) -> bool:
    return bool(len(_rows_at(stop, history)))


def until_stop(stop: Stop, history: History) -> History:
    """The part of a history that a run would have if it had ended at this stop."""
    rows = _rows_at(stop, history)
    return {name: each[: rows[0] + 1] for name, each in history.items()} if len(rows) else history


def measures_at_budget(spec: Spec, record: RunRecord) -> dict[str, float]:
    """Measure a run without the training that `packtune extend` added, so that all runs compare."""
    history = until_stop(spec.stop, record.history) if record.extended_to else record.history
    return measures(spec, history, record.evaluations, record.pruned_at, pace=record.pace)


def result_row(spec: Spec, record: RunRecord, measured: Mapping[str, float]) -> dict[str, Any]:
    """The facts of a run that an objective reads, for a search that has no `runs` frame."""
    names = "config_id", "seed", "status", "score", "steps", "ended_early"
    facts = {name: getattr(record, name) for name in names}
    return facts | {"env": record.env or spec.envs[0], **measured}


def as_columns(rows: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
    return {name: [row[name] for row in rows] for name in rows[0]}


def result_table(spec: Spec, records: Sequence[RunRecord]) -> dict[str, list[Any]]:
    return as_columns([result_row(spec, each, measures_at_budget(spec, each)) for each in records])


def is_broken(runs: Mapping[str, Any]) -> np.ndarray:
    """Which runs diverged or failed. `runs` maps the names of columns to their values."""
    return np.array([status in BROKEN for status in runs["status"]], bool)


def lowest_score_seen(runs: Mapping[str, Any]) -> float:
    """The lowest score that any of these runs had at any time."""
    lowest = np.asarray(runs["lowest_score"], float)
    return float(np.nanmin(lowest)) if np.isfinite(lowest).any() else np.nan
