"""Stands in for training: answers a config with a recorded run of the quality that it would reach.

A run's quality is the normal score of its rank among the recorded runs. A config's mean quality is
predicted by a Gaussian process and by boosted trees, in equal parts. A seed adds the error that
this prediction made, out of sample, on a config of about that quality. The answer is a recorded run
with the resulting rank, so evaluations and curves are real. The preset's own runs are left out of
the fit, to check it.
"""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri
from sklearn.ensemble import GradientBoostingRegressor
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Matern, WhiteKernel
from sklearn.model_selection import KFold, cross_val_predict
from tasks import SearchTask

from packtune.hyperparameters.parameter import Role
from packtune.resources.run_time import modelled_time

RECORDED = Path(__file__).parent / "recorded"
POINTS = 16
"""A recorded curve has a score at each of this many equal parts of the run."""
# Errors are drawn from configs within about this much quality, and curves from this many ranks.
_ALIKE, _RANKS = 0.25, 4


class Training(NamedTuple):
    """A run's evaluation, its scores, and its cost as a multiple of the preset's."""

    value: float
    curve: np.ndarray
    cost: float


class Surrogate:
    def __init__(self, task: SearchTask) -> None:
        runs = pd.read_csv(RECORDED / f"{task.name}.csv")
        runs["value"] = runs["value"].fillna(runs["value"].min())
        is_preset = (runs[list(task.axes)] == pd.Series(task.preset)).all(axis=1)
        self.task, self.of_the_preset = task, runs["value"][is_preset].to_numpy()
        self.runs = runs = runs[~is_preset].sort_values("value", kind="stable")
        samples = runs.to_dict("records")
        self._values, self._curves = runs["value"].to_numpy(), runs.filter(like="score_").to_numpy()
        self._positions = np.array(list(map(task.quantiles, samples)))
        self._fit(ndtri((runs["value"].rank().to_numpy() - 0.5) / len(runs)))
        kind = task.prepared.spec.params_class
        self._shapes, self._times = [n for n in task.axes if kind.role(n) != Role.NUMBER], {}
        modelled = [sum(self.time(each)) for each in samples]
        self._seconds = np.polynomial.Polynomial.fit(modelled, runs["seconds"], 1)
        self._unit = self._seconds(sum(self.time(task.preset)))

    def _fit(self, quality: np.ndarray) -> None:
        positions = self._positions
        kernel = 1.0 * Matern(np.ones(positions.shape[1]), (0.1, 10), nu=1.5) + WhiteKernel(0.3)
        with warnings.catch_warnings(action="ignore"):
            kernel = GaussianProcessRegressor(kernel).fit(positions, quality).kernel_
        trees = GradientBoostingRegressor(
            learning_rate=0.05, max_depth=4, min_samples_leaf=5, subsample=0.6, random_state=0
        )
        models = GaussianProcessRegressor(kernel, optimizer=None), trees
        folds = KFold(8, shuffle=True, random_state=0)
        unseen = [cross_val_predict(each, positions, quality, cv=folds) for each in models]
        self._predicted = np.mean(unseen, axis=0)
        self._errors = quality - self._predicted
        self.explained = 1 - self._errors.var() / quality.var()
        """The share of the variance in quality that it predicts out of sample."""
        self._models = [each.fit(positions, quality) for each in models]

    def time(self, sample):
        """The modelled time, which `auto` may know. A method is charged the recorded seconds."""
        if (shape := tuple(sample[name] for name in self._shapes)) not in self._times:
            config = self.task.prepared.space.config({n: sample[n] for n in self.task.axes})
            self._times[shape] = modelled_time(config, self.task.steps)
        return self._times[shape]

    def _ranks(self, sample) -> tuple[np.ndarray, np.ndarray]:
        """The ranks that a config's seeds may reach, and the chance of each."""
        position = np.array([self.task.quantiles(sample)])
        quality = np.mean([each.predict(position) for each in self._models])
        chances = np.exp(-np.square((self._predicted - quality) / _ALIKE) / 2)
        ranks = (ndtr(quality + self._errors) * len(self._values)).astype(int)
        return ranks.clip(max=len(self._values) - 1), chances / chances.sum()

    def train(self, sample, random: np.random.Generator) -> Training:
        """Of the runs with about the drawn rank, the curve is that of the nearest config."""
        ranks, chances = self._ranks(sample)
        rank = random.choice(ranks, p=chances)
        ends = np.searchsorted(
            self._values, [value := self._values[rank], np.nextafter(value, np.inf)]
        )
        alike = np.arange(max(ends[0] - _RANKS, 0), min(ends[1] + _RANKS, len(self._values)))
        distances = np.square(self._positions[alike] - self.task.quantiles(sample)).sum(axis=1)
        curve = self._curves[alike[random.choice(np.argsort(distances)[:2])]]
        return Training(value, curve, self._seconds(sum(self.time(sample))) / self._unit)

    def true_value(self, sample) -> float:
        """The mean over endless held-out seeds."""
        ranks, chances = self._ranks(sample)
        return float(self._values[ranks] @ chances)
