"""The searches that `auto` is set beside. Each yields, after each run, its cost and its leader.

They search the unit cube of the task's ranges, begin with the preset, and see every result before
the next suggestion, which is their best case. Their leader is the best finished run.
"""

import itertools
import tempfile

import numpy as np
import optuna
from surrogate import POINTS, Surrogate

optuna.logging.set_verbosity(optuna.logging.ERROR)
QUARTER = POINTS // 4


def random_search(surrogate: Surrogate, seed: int):
    task, random, best = surrogate.task, np.random.default_rng(seed), (-np.inf, None)
    draws = (task.sample_at(random.random(len(task.axes))) for _ in itertools.count())
    for sample in itertools.chain([task.preset], draws):
        run = surrogate.train(sample, random)
        best = max(best, (run.value, sample), key=lambda each: each[0])
        yield run.cost, best[1]


def tpe(surrogate: Surrogate, seed: int, pruner: optuna.pruners.BasePruner | None = None):
    task, random, best = surrogate.task, np.random.default_rng(seed), (-np.inf, None)
    sampler = optuna.samplers.TPESampler(seed=seed)
    study = optuna.create_study(direction="maximize", sampler=sampler, pruner=pruner)
    study.enqueue_trial(dict(zip(task.axes, task.quantiles(task.preset), strict=True)))
    while True:
        trial = study.ask()
        sample = task.sample_at([trial.suggest_float(name, 0, 1) for name in task.axes])
        run, share = surrogate.train(sample, random), 1.0
        for point in range(QUARTER, POINTS, QUARTER) if pruner else ():
            if np.isfinite(score := run.curve[point - 1]):
                trial.report(score, point)
                if trial.should_prune():
                    share = point / POINTS
                    break
        if share < 1:
            study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        else:
            study.tell(trial, run.value)
            best = max(best, (run.value, sample), key=lambda each: each[0])
        yield share * run.cost, best[1]


def tpe_with_halving(surrogate: Surrogate, seed: int):
    """With rungs at a quarter and a half."""
    return tpe(surrogate, seed, optuna.pruners.SuccessiveHalvingPruner(QUARTER, 2))


def dehb(surrogate: Surrogate, seed: int):
    """With rungs at a quarter and a half. A promoted config goes on, and pays only for the rest."""
    from dehb import DEHB
    from loguru import logger

    task, random = surrogate.task, np.random.default_rng(seed)
    guess = np.array(task.quantiles(task.preset))
    runs = {guess.tobytes(): (first := surrogate.train(task.preset, random), POINTS)}
    best = first.value, task.preset
    yield first.cost, task.preset
    with tempfile.TemporaryDirectory() as scratch:
        logger.disable("dehb")
        rungs = {"min_fidelity": QUARTER, "max_fidelity": POINTS, "eta": 2}
        cube = {"dimensions": len(guess), "configspace": False}
        search = DEHB(**rungs, **cube, seed=seed, n_workers=1, save_freq="end", output_path=scratch)
        for count in itertools.count():
            job = search.ask()
            job["config"] = job["config"] if count else guess
            sample, rung = task.sample_at(job["config"]), round(job["fidelity"])
            key = job["config"].tobytes()
            run, paid = runs.get(key) or (surrogate.train(sample, random), 0)
            runs[key], cost = (run, max(rung, paid)), run.cost * max(rung - paid, 0) / POINTS
            value = run.value if rung == POINTS else np.nan_to_num(run.curve[rung - 1], nan=-1e9)
            search.tell(job, {"fitness": -value, "cost": cost})
            if rung == POINTS:
                best = max(best, (value, sample), key=lambda each: each[0])
            yield cost, best[1]
