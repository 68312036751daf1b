"""Looks for a config that is cheaper than the winner, and is shown to be as good.

That a config may be as good is not enough, since with few seeds nearly all may be. The whole
interval of what it gives up must lie within a margin: a test of non-inferiority.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from packtune.analysis.objectives.base import TrainedObjective
from packtune.analysis.objectives.fitness import aggregate_runs, run_fitness
from packtune.analysis.objectives.registry import (
    OBJECTIVES,
    is_log_scaled,
    objective_of,
    second_objective_of,
)
from packtune.analysis.ranking.front import first_fitness, is_sound, second_fitness
from packtune.analysis.results.loading import Results
from packtune.analysis.uncertainty import Difference, difference

_SHARE_OF_GAIN, _SHARE_OF_VALUE = 0.05, 0.1


class Alternative(NamedTuple):
    """A config beside the winner. `gap` is the fitness that it gives up, measured on `seeds`."""

    row: int
    gap: Difference
    seeds: int
    is_held_out: bool
    is_as_good: bool


class Alternatives:
    """The sound configs with the winner's budget that beat it on the second objective, or on cost.

    `second` has the fitness of the winner and of all those configs under that `objective`, by row
    of `configs`. `better` are the rows of those that beat it, best first. The sweep needs a winner.
    """

    def __init__(self, results: Results, margin: float | None = None) -> None:
        spec, self._ranking, configs = results.spec, results.ranking, results.configs
        self.objective = second_objective_of(spec) or OBJECTIVES["cost"]
        rivals = configs[self._ranking.is_compared & is_sound(configs)]
        self.second = pd.Series(np.nan, configs.index[:1])
        if spec.second_objective or spec.trainer_kind.knows_workload:
            found = second_fitness(spec, self.objective, rivals, results.frames.ranked)
            self.second = found.combine_first(self.second)
        better = self.second[self.second > self.second[0]]
        self.better = better.sort_values(ascending=False, kind="stable").index
        self.margin = usual_margin(results) if margin is None else margin
        # Held-out seeds count where both have enough, and never against the other's search seeds.
        is_confirmed = configs["confirmed_objective_low"].notna()
        self._is_held_out = is_confirmed & is_confirmed[0]
        held_out, searched = configs["confirmed_objective"], configs["objective"]
        # Where a model ranks, one lucky seed does not bring a config close.
        believed = first_fitness(spec, configs)
        in_search = np.maximum(searched[0] - searched, believed[0] - believed)
        gaps = (held_out[0] - held_out).where(self._is_held_out, in_search)
        self._gaps = gaps[self.better]
        # Of several that are tested, one may pass by luck.
        has_interval = self._is_held_out | configs["objective_low"].notna()
        may_pass = has_interval & (configs["tied_with_best"] | (gaps <= self.margin))
        self._tested = max(int(may_pass[self.better].sum()), 1)
        ranks_by_reach = "reached" in objective_of(spec).ranked_columns().values()
        reached = configs["confirmed_reached"].where(self._is_held_out, configs["reached"])
        bar = np.where(self._is_held_out, configs["confirmed_reached"][0], configs["reached"][0])
        self._misses_more = (reached < bar) & ranks_by_reach

    def close(self) -> Iterator[Alternative]:
        """Those whose measured gap is within the margin, best on the second objective first."""
        return map(self._beside_winner, self._gaps.index[self._gaps <= self.margin])

    def chosen(self) -> Alternative | None:
        """The best on the second objective that is shown to be as good as the winner."""
        return next((each for each in self.close() if each.is_as_good), None)

    def nearest(self) -> Alternative:
        """The one to look at where none is chosen: the first `close` one, or the least gap."""
        return next(self.close(), None) or self._beside_winner(self._gaps.idxmin())

    def _beside_winner(self, row: int) -> Alternative:
        ranking, is_held_out = self._ranking, bool(self._is_held_out[row])
        place = int(ranking.is_compared[:row].sum()) if is_held_out else row
        pair = (ranking.compared if is_held_out else ranking.searched)[np.array([0, place])]
        gap = difference(pair[np.array([0])], pair[np.array([1])], (1, self._tested))
        if gap.value == 0 and (pair.own_noise == 0).all():
            # All their seeds gave one value, as at a ceiling, so the winner is no safer a choice.
            gap = Difference(0.0, 0.0, 0.0)
        is_as_good = gap.high <= self.margin and not self._misses_more[row]
        return Alternative(row, gap, int(pair.seeds.min()), is_held_out, bool(is_as_good))


def usual_margin(results: Results) -> float:
    """How much fitness a config may give up and still be as good as the winner.

    It is a small share of what the winner gained over its start, or over the median config if that
    is lower. A very poor start would make that wide, so it is also a small share of its value.
    """
    spec, configs = results.spec, results.configs
    best = configs["objective"][0]
    gain = best - np.fmin(_fitness_at_start(results), configs["objective"].median())
    # A difference of logarithms is a share already.
    size = 1 if is_log_scaled(spec, objective_of(spec)) else abs(best)
    return float(f"{max(min(_SHARE_OF_GAIN * gain, _SHARE_OF_VALUE * size), 0):.2g}")


def _fitness_at_start(results: Results) -> float:
    """The winner's fitness if each of its runs had kept the first value that it logged."""
    spec, objective, searched = results.spec, objective_of(results.spec), results.searched_runs
    runs = searched[searched["config_id"] == results.configs["config_id"][0]]
    history, starts = results.history_of(runs), np.nan
    if isinstance(objective, TrainedObjective) and spec.training_column in history:
        starts = runs["run_id"].map(history.groupby("run_id")[spec.training_column].first())
    fitness = run_fitness(spec, runs.assign(**{objective.column: starts}), objective, searched)
    strata = [fitness[rows] for rows in runs.groupby("env").indices.values()]
    return aggregate_runs(spec, objective, strata)
