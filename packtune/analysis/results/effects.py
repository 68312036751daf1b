"""Finds each searched parameter's effect: whether it matters, and which of its values are good."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd

from packtune.analysis.model.additive import AdditiveModel, Basis
from packtune.analysis.model.beliefs import (
    coordinates_of,
    counted_fitness,
    one_thread,
    results_of,
    standardised,
)
from packtune.analysis.model.coordinates import as_in_a_spec
from packtune.analysis.ranking.counted_runs import counted_runs
from packtune.analysis.results.alternatives import usual_margin
from packtune.analysis.results.loading import Results
from packtune.analysis.statistics import Share
from packtune.search_spaces.schema.axes import LISTS, Axis, matches
from packtune.search_spaces.schema.spec import SEARCHABLE_KEYS, Spec

YES, LITTLE, NOT_SHOWN, TOO_FEW = "yes", "little", "not shown", "too few runs"
# With fewer results than this for each parameter, no range is given.
_RESULTS_NEEDED = 4
# The test's level, and that for few results or pruned ones, whose errors are far from normal.
_FALSE_ALARMS, _STRICTER = 0.04, 0.01
_MOST_VALUES = 100
# The deviations by which an effect is shown to be small, or the winner's value to be beaten.
_PROOF = 2.0
# A rise to an edge is measured from these parts of the range away, and needs so many deviations.
_REACHES, _RISES = (0.25, 0.1), np.array([2.0, 0.75])
# The winner lies within this part of the range from the edge, and some run within the second.
_WINNER_NEAR, _RUN_NEAR = 0.3, 0.1
# The middle half of the standard normal distribution, for an interquartile mean.
_MIDDLE = np.array([-0.52, -0.25, 0, 0.25, 0.52])
# A value is tamed to lie at most this many interquartile ranges beyond the quartiles.
_FENCE = 2
_UNKNOWN = Share(np.nan, 0, 1)


class Effect(NamedTuple):
    """What the runs say of one parameter, with the others at the winner's values.

    `values` are those that were tried, in order, and have the `predicted` fitness. They are given
    only where it `matters` as `YES` or `LITTLE`. `edge` is 1 or -1 if results still improve towards
    the top or the bottom of its range. `share` is the model's, as in `AdditiveModel.share`.
    """

    matters: str
    share: Share = _UNKNOWN
    values: Sequence[Any] = ()
    predicted: Sequence[float] = ()
    good: Sequence[Any] = ()
    edge: int = 0


class Effects(NamedTuple):
    """The effect of each parameter. A good value loses at most `margin` of fitness.

    `best` has the winner's value of each parameter that applies to it.
    """

    of: dict[str, Effect]
    best: dict[str, Any]
    margin: float
    is_scarce: bool


_KNOWN: WeakKeyDictionary[Results, Effects] = WeakKeyDictionary()


def effects(results: Results) -> Effects:
    """A sweep's effects, worked out once. A population has none, as its values change."""
    if results not in _KNOWN:
        runs = counted_runs(results.spec, results.searched_runs)
        winner = None if results.why_no_winner else results.configs["config_id"][0]
        margin = usual_margin(results) if winner and results.spec.searched else np.nan
        found = Effects({}, {}, margin, True)
        if results.spec.searched and not results.has_schedules:
            found = effects_among(results.spec, runs, winner, margin)
        _KNOWN[results] = found
    return _KNOWN[results]


def effects_among(spec: Spec, runs: pd.DataFrame, winner: str | None, margin: float) -> Effects:
    """The effects that a `runs` frame shows. `winner` is a config's id."""
    configs = runs.drop_duplicates("config_id").set_index("config_id")
    columns = [_column(spec, name, configs) for name in spec.searched]
    row = configs.index.get_loc(winner) if winner in configs.index else None
    best = {c.name: c.values[row] for c in columns if row is not None and c.positions[row] >= 0}
    places = {name: [at] for at, name in enumerate(configs.index)}
    results = results_of(spec, runs, places) if len(runs) else []
    fitness = np.array([each.fitness for each in results])
    is_scarce = len(results) < _RESULTS_NEEDED * len(columns)
    if len(results) <= _RESULTS_NEEDED or not np.isfinite(fitness).any():
        return Effects(dict.fromkeys(spec.searched, Effect(TOO_FEW)), best, margin, True)
    rows = np.array([each.position[0] for each in results], int)
    is_pruned = np.array([each.is_pruned for each in results])
    with one_thread():
        study = _Study(spec, columns, rows, fitness, is_pruned)
        origin = None if is_scarce or np.isnan(margin) else row
        rate = _STRICTER if is_scarce or is_pruned.any() else _FALSE_ALARMS
        found = {c.name: study.effect(at, origin, margin, rate) for at, c in enumerate(columns)}
    if is_scarce:
        found = {n: each if each.matters == YES else Effect(TOO_FEW) for n, each in found.items()}
    return Effects(found, best, margin, is_scarce)


class _Column(NamedTuple):
    """A parameter's value and position in each config. The position is NaN where it is not used."""

    name: str
    axis: Axis
    values: list[Any]
    positions: np.ndarray
    basis: Basis


def _column(spec: Spec, name: str, configs: pd.DataFrame) -> _Column:
    axis, values = coordinates_of(spec).axes[name], list(map(as_in_a_spec, configs[name].tolist()))
    is_used, positions = _is_used(spec, name, configs), np.full(len(configs), np.nan)
    if axis.is_ordered:
        places = {each: axis.quantile(each) for each in values if axis.holds(each)}
        positions[is_used] = [places.get(values[row], np.nan) for row in np.flatnonzero(is_used)]
        count = len(axis.values) if axis.form in LISTS else 0
    else:
        options, codes = np.unique(np.array(list(map(repr, values)))[is_used], return_inverse=True)
        count = max(len(options), 1)
        positions[is_used] = (codes + 0.5) / count
    # A frame holds whole numbers as floats where some config lacks them.
    written = {each: each for each in axis.values if isinstance(each, int | float)}
    is_whole = axis.form not in LISTS and isinstance(axis.at(0.5), int)
    values = [
        (int(each) if is_whole else written.get(each, each)) if isinstance(each, float) else each
        for each in values
    ]
    return _Column(name, axis, values, positions, Basis.of(count, axis.is_ordered))


def _is_used(spec: Spec, name: str, configs: pd.DataFrame) -> np.ndarray:
    """In which configs an entry of `params` sets a parameter that has an effect."""
    is_used, when = np.full(len(configs), name in SEARCHABLE_KEYS), spec.params[name].when
    for algorithm in spec.algorithms:
        kind, rows = spec.class_of(algorithm), (configs["algorithm"] == algorithm).to_numpy()
        for parameter in (own for own, e in spec.names_for(algorithm).items() if e == name):
            is_used[rows], declared = True, kind.declared.get(parameter)
            if (condition := declared and declared.only_if) or when:
                read = configs.columns.intersection([*when, *(kind.declared if condition else ())])
                records = configs.loc[rows, read].to_dict("records")
                given = ({n: as_in_a_spec(value) for n, value in each.items()} for each in records)
                is_used[rows] = [
                    matches(when, each) and (not condition or condition.holds(kind(each)))
                    for each in given
                ]
    return is_used


def _targets(fitness: np.ndarray) -> np.ndarray:
    """The model's scale: half the normal score of a result's rank, and half its tamed value."""
    from scipy.special import ndtri

    low, high = np.quantile(fitness, [0.25, 0.75])
    tamed = standardised(fitness.clip(low - _FENCE * (high - low), high + _FENCE * (high - low)))
    return standardised(tamed + ndtri((pd.Series(fitness).rank().to_numpy() - 0.5) / len(fitness)))


class _Curve(NamedTuple):
    """The model along an ordered axis: its `levels` at these `places`, and those as fitness."""

    places: np.ndarray
    levels: np.ndarray
    spread: np.ndarray
    predicted: np.ndarray

    def rising_edge(self, axis: Axis, winner: int, margin: float) -> int:
        """1 or -1 if it peaks at the winner's end of the range and still rises there, or else 0."""
        side, end = (1, -1) if self.places[winner] > 0.5 else (-1, 0)
        away = np.abs(self.places - axis.quantile(axis.values[end]))
        is_near = away[winner] < _WINNER_NEAR and away[end] < _RUN_NEAR
        if not is_near or self.levels[end] < self.levels.max():
            return 0
        steps = np.where(away == away[end], np.inf, away - away[end])
        inner = [np.abs(steps - reach).argmin() for reach in _REACHES]
        doubts = np.linalg.norm(self.spread[end] - self.spread[inner], axis=1)
        is_rising = (self.levels[end] - self.levels[inner] > _RISES * doubts).all()
        return side if is_rising and self.predicted[end] - self.predicted[inner[0]] > margin else 0


class _Study:
    """Reads each parameter's effect from one model of the results of the configs `rows`."""

    def __init__(
        self,
        spec: Spec,
        columns: Sequence[_Column],
        rows: np.ndarray,
        fitness: np.ndarray,
        is_pruned: np.ndarray,
    ) -> None:
        is_whole = np.isfinite(fitness) & ~is_pruned
        fitness = counted_fitness(fitness, is_pruned)
        self._columns, self._tried, self._whole = columns, np.unique(rows), rows[is_whole]
        self._positions = np.column_stack([each.positions for each in columns])
        self._parents = {"algorithm"}.union(*(axis.when for axis in spec.params.values()))
        sampled = [at for at, each in enumerate(columns) if spec.params[each.name].sampled]
        # What the model misses about a lone sampled parameter is that parameter's own effect.
        draws = np.arange(len(rows))
        if sampled[1:]:
            points = np.nan_to_num(self._positions[rows][:, sampled], nan=-1)
            draws = np.unique(points, axis=0, return_inverse=True)[1].ravel()
        targets, bases = _targets(fitness), [each.basis for each in columns]
        self._model = AdditiveModel(bases, self._positions[rows], targets, draws)
        self._scale = np.sort(targets), np.sort(fitness)

    def _fitness(self, levels: np.ndarray | float) -> np.ndarray:
        """The interquartile mean that the seeds would have at these levels of the model's scale."""
        seeds = np.add.outer(levels, self._model.noise * _MIDDLE)
        return np.asarray(np.interp(seeds, *self._scale).mean(axis=-1))

    def effect(self, axis: int, winner: int | None, margin: float, false_alarms: float) -> Effect:
        """Without a winner that has this parameter, it says only whether that matters."""
        column = self._columns[axis]
        if len(rows := self._examples(column, winner)) < 2:
            return Effect(TOO_FEW)
        is_shown, share = self._model.is_shown(axis, false_alarms), self._model.share(axis)
        found = Effect(YES, share) if is_shown else Effect(NOT_SHOWN, share._replace(low=0.0))
        if winner is None or winner not in rows:
            return found
        at, places = int(np.argmax(rows == winner)), column.positions[rows]
        levels, spread = self._model.predict(axis, self._changed(axis, rows, winner))
        is_supported = np.isin(places, column.positions[[winner, *self._whole]])
        peak = np.where(is_supported, levels, -np.inf).argmax()
        # No result is higher, so above it all values would seem alike.
        levels -= max(levels[peak] - self._scale[0][-1], 0)
        doubts, predicted = np.linalg.norm(spread - spread[peak], axis=1), self._fitness(levels)
        extremes = self._fitness(levels + _PROOF * np.outer([-1, 1], doubts))
        if np.abs(extremes - predicted[peak]).max() <= margin:
            found = found._replace(matters=LITTLE)
        elif not is_shown:
            return found
        # A lucky winner may have a value that is clearly not the best.
        is_beaten = predicted[peak] - predicted[at] > margin
        start = peak if is_beaten and levels[peak] - levels[at] > _PROOF * doubts[at] else at
        is_good = predicted[start] - predicted <= margin
        if column.axis.is_ordered:
            stretches = np.cumsum(~is_good)
            is_good &= stretches == stretches[start]
        is_good &= is_supported
        values = [column.values[row] for row in rows]
        good = [each for each, keep in zip(values, is_good, strict=True) if keep]
        found = found._replace(values=values, predicted=predicted.tolist(), good=good)
        if found.matters != YES or not column.axis.is_ordered or len(rows) < 3:
            return found
        curve = _Curve(places, levels, spread, predicted)
        return found._replace(edge=curve.rising_edge(column.axis, at, margin))

    def _examples(self, column: _Column, winner: int | None) -> np.ndarray:
        """A config for each tried value, in order, and with the winner. Many values are thinned."""
        rows = np.r_[[] if winner is None else [winner], self._tried].astype(int)
        rows = rows[column.positions[rows] >= 0]
        rows = rows[np.unique(column.positions[rows], return_index=True)[1]]
        if len(rows) <= _MOST_VALUES or not column.axis.is_ordered:
            return np.asarray(rows)
        places = column.positions[rows]
        kept = np.searchsorted(places, np.linspace(places[0], places[-1], _MOST_VALUES))
        return np.asarray(rows[np.isin(np.arange(len(rows)), kept) | (rows == winner)])

    def _changed(self, axis: int, rows: np.ndarray, winner: int) -> np.ndarray:
        """The winner's position, with one axis moved to where each of these configs has it.

        An option that brings parameters of its own, as an algorithm does, has its best config's.
        """
        own, positions = self._positions[:, axis], np.tile(self._positions[winner], (len(rows), 1))
        positions[:, axis] = own[rows]
        if self._columns[axis].name in self._parents and self._columns[axis].axis.form in LISTS:
            levels, _ = self._model.predict(axis, self._positions[self._tried])
            best_first = self._tried[np.argsort(-levels, kind="stable")]
            for at in np.flatnonzero(rows != winner):
                positions[at] = self._positions[best_first[own[best_first] == own[rows[at]]][0]]
        return positions
