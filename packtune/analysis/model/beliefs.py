"""What a sweep's runs together say about each config. `method: auto` searches and ranks by it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from packtune.analysis.measures import is_broken
from packtune.analysis.model.coordinates import Coordinates
from packtune.analysis.model.gaussian_process import Data, GaussianProcess, Geometry
from packtune.analysis.objectives.base import Objective, Runs
from packtune.analysis.objectives.fitness import aggregate_runs, run_fitness
from packtune.analysis.objectives.registry import objective_of, training_objective_of
from packtune.hyperparameters.directions import Directions
from packtune.search_spaces.schema.spec import FirstGuess, Spec

# Values say how far apart the good results lie, and ranks are proof against a wild one.
_WEIGHT_OF_VALUES = 0.6
# A config must be this many deviations better than one about which more is known.
_CAUTION = 0.7
# The noise of a result that was stopped early or is another sweep's, as a multiple of the usual.
_INDIRECT = 2.0
_MOST_CONFIGS = 256
_ENDED = ("finished", "pruned", "diverged", "failed")


class Result(NamedTuple):
    """How a config did on one seed, over all envs. `fitness` is NaN if it broke or gave no value.

    Of equal results, the one with the higher `speed` counts as better. `source` is as in `Data`.
    """

    position: Sequence[float]
    fitness: float
    speed: float = 0.0
    is_pruned: bool = False
    source: int = 0


def results_of(
    spec: Spec,
    runs: Runs,
    positions: Mapping[str, Any],
    objective: Objective | None = None,
) -> list[Result]:
    """A result for each seed of a config that has ended on every env. `positions` are by id."""
    objective, status = objective or objective_of(spec), np.asarray(runs["status"])
    fitness, is_pruned = run_fitness(spec, runs, objective), status == "pruned"
    if objective.is_of_last_policy and not objective.is_second:
        in_training = run_fitness(spec, runs, training_objective_of(spec))
        fitness = np.where(is_pruned, objective.stand_ins(in_training, runs), fitness)
    fitness[is_broken(runs) | np.asarray(runs["ended_early"], bool)] = np.nan
    speeds = np.nan_to_num(np.asarray(runs["auc"], float)) * objective.sign * objective.is_return
    groups = defaultdict[tuple[str, int], list[int]](list)
    for row, key in enumerate(zip(runs["config_id"], runs["seed"], strict=True)):
        groups[key] += [row] if status[row] in _ENDED else []

    def over_envs(rows: list[int]) -> float:
        if len(rows) == 1 or np.isnan(fitness[rows]).any():
            return float(fitness[rows].sum())
        return aggregate_runs(spec, objective, list(fitness[rows, None]))

    return [
        Result(positions[config_id], over_envs(rows), speeds[rows].mean(), is_pruned[rows].any())
        for (config_id, _), rows in sorted(groups.items())
        if len(rows) == len(spec.envs)
    ]


def standardised(values: np.ndarray) -> np.ndarray:
    values = values / (np.abs(values).max() or 1)
    return np.asarray((values - values.mean()) / max(values.std(), 1e-9))


def counted_fitness(fitness: np.ndarray, is_pruned: np.ndarray) -> np.ndarray:
    """A broken run counts as the worst, and a pruned one as at most the median finished one."""
    is_sound = np.isfinite(fitness)
    if (is_finished := is_sound & ~is_pruned).any():
        fitness = np.where(is_pruned, np.minimum(fitness, np.median(fitness[is_finished])), fitness)
    return np.where(is_sound, fitness, fitness[is_sound].min() if is_sound.any() else 0)


def _targets(results: Sequence[Result]) -> tuple[np.ndarray, np.ndarray]:
    """The `counted_fitness` of one sweep's results, and the same on the model's scale."""
    from scipy.special import ndtri

    fitness, speeds, is_pruned = np.array([each[1:4] for each in results], float).T
    is_sound, fitness = np.isfinite(fitness), counted_fitness(fitness, is_pruned > 0)
    keys = np.column_stack([is_sound, fitness, speeds * is_sound])
    _, places, counts = np.unique(keys, axis=0, return_inverse=True, return_counts=True)
    normal = ndtri((counts.cumsum() - counts / 2)[places.ravel()] / len(fitness))
    mixed = _WEIGHT_OF_VALUES * standardised(fitness) + (1 - _WEIGHT_OF_VALUES) * normal
    return fitness, standardised(mixed)


def _thinned(data: Data) -> Data:
    """At most `_MOST_CONFIGS` rows: the repeated, those nearest the best, and some of the rest.

    A row is kept for where it lies, since keeping it for its own value would flatter its region.
    """
    if len(data.values) <= _MOST_CONFIGS:
        return data
    best = data.positions[np.argsort(-data.values, kind="stable")[: _MOST_CONFIGS // 8]]
    distances = np.square(data.positions - np.median(best, axis=0)).sum(axis=1)
    order, half = np.lexsort([distances, data.noise >= 1]), _MOST_CONFIGS // 2
    kept = order[np.r_[:half, np.linspace(half, len(order) - 1, half).astype(int)]]
    return Data(*(each[kept] for each in data))


class Belief:
    """A model of results. Its `process` predicts on a standardised scale, where higher is better.

    `flat_share` is the share of this sweep's finished runs that merely tie with the worst, as
    those do that never meet a sparse reward. Use it within `one_thread`.
    """

    def __init__(self, results: Sequence[Result], geometry: Geometry) -> None:
        ends = [r.fitness for r in results if not (r.source or r.is_pruned or np.isnan(r.fitness))]
        self.flat_share = (ends.count(min(ends)) - 1) / len(ends) if ends else 0.0
        parts, self._scale = [], (np.zeros(1), np.full(1, np.nan))
        for source in sorted({each.source for each in results}):
            own = [each for each in results if each.source == source]
            fitness, targets = _targets(own)
            if not source:
                self._scale = np.sort(targets), np.sort(fitness)
            weights = np.array([1 / _INDIRECT if r.is_pruned or source else 1 for r in own])
            positions, places = np.unique([r.position for r in own], axis=0, return_inverse=True)
            total, weighted = (np.bincount(places.ravel(), w) for w in (weights, weights * targets))
            parts.append(Data(positions, weighted / total, 1 / total, np.full(len(total), source)))
        data = Data(*map(np.concatenate, zip(*parts, strict=True)))
        self.process = GaussianProcess.fit(_thinned(data), geometry)

    def cautious(self, positions: np.ndarray) -> np.ndarray:
        """The value by which configs rank: the prediction, less part of its doubt."""
        means, deviations = self.process.predict(positions)
        return np.asarray(means - _CAUTION * deviations).round(6)

    def as_fitness(self, values: np.ndarray) -> np.ndarray:
        """Turn values on the model's scale into fitness, within the range of the results."""
        return np.asarray(np.interp(values, *self._scale))


def one_thread() -> threadpool_limits:
    """A block for the model's algebra. Threads would wait on busy cores, and may change bits."""
    import scipy.linalg  # noqa: F401  The limit holds only for libraries that are loaded.

    return threadpool_limits(1, "blas")


def coordinates_of(spec: Spec) -> Coordinates:
    return Coordinates({name: spec.params[name] for name in spec.searched})


def geometry_of(spec: Spec, guess: FirstGuess | None) -> Geometry:
    coordinates, position = coordinates_of(spec), guess.position if guess else {}
    directions = np.zeros((len(Directions._fields), len(coordinates.axes)))
    for algorithm in spec.algorithms if spec.trainer_kind.declares_parameters else ():
        names = {entry: name for name, entry in spec.names_for(algorithm).items()}
        for row, pulls in zip(directions, spec.class_of(algorithm).directions, strict=True):
            row += [pulls.get(names.get(entry, ""), 0) for entry in coordinates.axes]
    # An axis that several algorithms share pulls no harder for that.
    directions = directions.clip(-1, 1) * coordinates.ordered
    guessed = np.array(list(map(position.get, coordinates.axes)), float)
    return Geometry(coordinates.ordered, guessed, directions)


def positions_by_config(coordinates: Coordinates, runs: pd.DataFrame) -> dict[str, Any]:
    """The position of each config in a `runs` frame."""
    configs = runs.drop_duplicates("config_id")
    values = configs.reindex(columns=list(coordinates.axes)).to_dict("records")
    return dict(zip(configs["config_id"], coordinates.positions(values), strict=True))


def predictions(spec: Spec, runs: pd.DataFrame) -> pd.DataFrame:
    """By id, the `belief` in each config that has finished on some seed, and that as `predicted`.

    `runs` are the search's own, at the spec's budget.
    """
    coordinates = coordinates_of(spec)
    positions = positions_by_config(coordinates, runs)
    ids = runs["config_id"][runs["status"] == "finished"].unique()
    if not len(ids) or not (results := results_of(spec, runs, positions)):
        return pd.DataFrame(columns=["belief", "predicted"], dtype=float)
    with one_thread():
        belief = Belief(results, geometry_of(spec, spec.first_guess))
        values = belief.cautious(np.array([positions[each] for each in ids]))
    return pd.DataFrame({"belief": values, "predicted": belief.as_fitness(values)}, ids)
