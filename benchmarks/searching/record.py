"""Trains the runs to which a task's surrogate is fitted, and writes them to recorded/TASK.csv.

Each config has one seed of its own. Some are drawn over the whole space, some near the preset, and
the rest near the best so far, since that is where a search spends its time. The preset gets several
seeds. A row has the config, the CPU seconds, the evaluation, and the score at each sixteenth.

Usage: record.py [TASK ...]
"""

import contextlib
import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import ExtraTreesRegressor
from tasks import TASKS, SearchTask

from packtune.engines.base import start_trainer
from packtune.engines.trainer import Allocation, Evaluated
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.parameter import Role
from packtune.store.runs.records import RunRecord
from packtune.store.runs.scoreboard import SavedScores
from packtune.worker.bookkeeping import ActiveRun, Bookkeeper
from packtune.worker.jobs import Job

RECORDED = Path(__file__).parent / "recorded"
POINTS, STACK = 16, 4
ANYWHERE, NEAR_THE_PRESET, NEAR_THE_BEST, OF_THE_PRESET = 32, 16, 32, 2
"""How many stacks of each kind are trained."""


def train(name: str, samples: list[dict], first_seed: int) -> list[dict]:
    """Train configs of one shape as a stack, with no Ray and no folder."""
    task = TASKS[name]
    spec, space = task.prepared.spec, task.prepared.space
    runs = [space.config(each).runs([first_seed + at])[0] for at, each in enumerate(samples)]
    active = {r.key: ActiveRun(Job(r, spec.stop), RunRecord.of(r), SavedScores(None)) for r in runs}
    books, left, results = Bookkeeper(active, None, 0), set(active), {}
    with contextlib.closing(StallWatch(600)) as watch:
        trainer = start_trainer(runs, Allocation(), {}, watch)
        began = time.process_time()
        while left:
            ended = books.add(trainer.iterate(), 0)
            if sound := [key for key, failure in ended.items() if not failure]:
                results |= trainer.evaluate(sound, spec.evaluation)
            trainer.drop(ended)
            left -= ended.keys()
        seconds = (time.process_time() - began) / len(runs)
        trainer.close()
    rows = []
    for sample, run in zip(samples, runs, strict=True):
        history, result = active[run.key].record.history, results.get(run.key)
        # A search sees a score only once an iteration has ended at or after a point.
        reached = np.searchsorted(history["steps"], np.arange(1, POINTS + 1) * task.steps / POINTS)
        scores = [*history["score"], None]
        rows.append(
            sample
            | {"seconds": seconds, "value": result.score if isinstance(result, Evaluated) else None}
            | {f"score_{point + 1}": scores[at] for point, at in enumerate(reached)}
        )
    return rows


def stacks_at(task: SearchTask, quantiles: np.ndarray) -> list[list[dict]]:
    """Samples at these positions, in stacks that each take the shape of their first."""
    kind, stacks = task.prepared.spec.params_class, []
    for rows in quantiles.reshape(-1, STACK, len(task.axes)):
        samples = list(map(task.sample_at, rows))
        shape = {n: value for n, value in samples[0].items() if kind.role(n) != Role.NUMBER}
        stacks.append([sample | shape for sample in samples])
    return stacks


def near(centres: np.ndarray, spread: float, random: np.random.Generator) -> np.ndarray:
    moved = np.abs(centres + random.normal(0, spread, centres.shape))
    return np.where(moved > 1, 2 - moved, moved)


def record(task: SearchTask, pool) -> None:
    random, rows, width = np.random.default_rng(0), [], len(task.axes)

    def add(stacks: list[list[dict]]) -> None:
        cases = [(task.name, each, 1 + len(rows) + STACK * at) for at, each in enumerate(stacks)]
        rows.extend(row for found in pool.starmap(train, cases, 1) for row in found)

    preset = np.tile(task.quantiles(task.preset), (NEAR_THE_PRESET * STACK, 1))
    first = np.vstack([random.random((ANYWHERE * STACK, width)), near(preset, 0.2, random)])
    add([[task.preset] * STACK] * OF_THE_PRESET + stacks_at(task, first))
    for _ in range(2):
        seen = np.array(list(map(task.quantiles, rows)))
        ranks = pd.DataFrame(rows)["value"].astype(float).rank(na_option="top")
        forest = ExtraTreesRegressor(200, min_samples_leaf=2, random_state=0).fit(seen, ranks)
        best = seen[np.argsort(-forest.predict(seen))[: len(rows) // 8]]
        add(stacks_at(task, near(random.choice(best, NEAR_THE_BEST * STACK // 2), 0.15, random)))
    table = pd.DataFrame(rows)
    measured = table.columns.difference(task.axes)
    table[measured] = table[measured].astype(float).map(lambda each: float(f"{each:.4g}"))
    table.to_csv(RECORDED / f"{task.name}.csv", index=False)
    print(f"{task.name}: {len(table)} runs in {table['seconds'].sum():.0f} CPU seconds", flush=True)


if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool() as workers:
        for name in sys.argv[1:] or TASKS:
            record(TASKS[name], workers)
