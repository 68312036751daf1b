"""Sets `method: auto` beside other searches, by the true value of each one's winner.

Every search runs on a task's surrogate, with the same ranges and the preset as its first guess.
Compute is counted in full runs of the preset. DEHB pins numpy 1, and works with numpy 2 all the
same: install it with `pip install --no-deps dehb && pip install ConfigSpace distributed loguru`.

Usage: compare.py [--seeds 20] [--tasks developed|unseen|all]
"""

import argparse
import multiprocessing

import numpy as np
import ours
import peers
from scipy import stats
from surrogate import Surrogate
from tasks import DEVELOPED_ON, TASKS, UNSEEN
from threadpoolctl import threadpool_limits

METHODS = {
    "auto": ours.auto,
    "random": peers.random_search,
    "TPE": peers.tpe,
    "TPE, halving": peers.tpe_with_halving,
    "DEHB": peers.dehb,
}
BUDGET, SHOWN = 96, (12, 32, 96)


def winners(surrogate: Surrogate, search) -> np.ndarray:
    """The true value of a search's leader at each whole amount of compute, up to the budget."""
    leader = surrogate.task.preset
    spent, values = [0.0], [surrogate.true_value(leader)]
    for cost, latest in search:
        if spent[-1] + cost > BUDGET:
            break
        spent.append(spent[-1] + cost)
        values.append(values[-1] if latest in (leader, None) else surrogate.true_value(latest))
        leader = latest or leader
    return np.array(values)[np.searchsorted(spent, np.arange(BUDGET + 1), "right") - 1]


def on_task(name: str, seeds: int) -> dict:
    """Each method's [seeds, compute] of true values, and how well the surrogate fits."""
    with threadpool_limits(1):
        surrogate = Surrogate(TASKS[name])
        found = {
            method: np.array([winners(surrogate, search(surrogate, s)) for s in range(seeds)])
            for method, search in METHODS.items()
        }
    values = [surrogate.true_value(each) for each in surrogate.runs.to_dict("records")]
    facts = surrogate.explained, surrogate.of_the_preset, np.median(values), max(values)
    return {"curves": found, "surrogate": facts}


def compute_to_reach(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The least compute from which our mean stays at or above theirs at the whole budget."""
    behind = np.flatnonzero(ours.mean(axis=0) < theirs[:, -1].mean())
    if len(behind) and behind[-1] == BUDGET:
        return "never"
    return str(behind[-1] + 1) if len(behind) else "0"


def lead(ours: np.ndarray, theirs: np.ndarray) -> str:
    """The difference of the means, with Welch's 95% interval."""
    low, high = stats.ttest_ind(ours, theirs, equal_var=False).confidence_interval()
    return f"{(low + high) / 2:+.3g} ± {(high - low) / 2:.2g}"


def print_table(header: list[str], rows) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def report(results: dict[str, dict]) -> None:
    curves = {name: each["curves"] for name, each in results.items()}
    rows = []
    for name, each in results.items():
        explained, real, median, best = each["surrogate"]
        modelled, error = curves[name]["auto"][0, 0], stats.sem(real)
        figures = (
            f"{real.mean():.3g} ± {error:.2g}",
            *(f"{x:.3g}" for x in (modelled, median, best)),
        )
        rows.append([name, f"{explained:.0%}", *figures])
    header = ["explained", "the preset's 8 seeds", "its surrogate", "median config", "best config"]
    print_table(["task", *header], rows)
    for group, tasks in (("developed on", DEVELOPED_ON), ("unseen", UNSEEN)):
        if all(task.name in results for task in tasks):
            ends = {task.name: results[task.name]["surrogate"][2:] for task in tasks}
            curves[f"mean, {group}"] = {
                method: np.mean(
                    [(curves[n][method] - a) / (b - a) for n, (a, b) in ends.items()], 0
                )
                for method in METHODS
            }
    print_table(
        ["task", *(f"{method} at {', '.join(map(str, SHOWN))}" for method in METHODS)],
        (
            [name, *(", ".join(f"{own[m][:, at].mean():.3g}" for at in SHOWN) for m in METHODS)]
            for name, own in curves.items()
        ),
    )
    rivals = list(METHODS)[1:]
    print_table(
        ["task", *(f"auto reaches {m} at" for m in rivals), *(f"over TPE at {n}" for n in SHOWN)],
        (
            [
                name,
                *(compute_to_reach(own["auto"], own[method]) for method in rivals),
                *(lead(own["auto"][:, at], own["TPE"][:, at]) for at in SHOWN),
            ]
            for name, own in curves.items()
        ),
    )


def main() -> None:
    groups = {"developed": DEVELOPED_ON, "unseen": UNSEEN, "all": DEVELOPED_ON + UNSEEN}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--tasks", choices=groups, default="all")
    options = parser.parse_args()
    names = [task.name for task in groups[options.tasks]]
    with multiprocessing.get_context("spawn").Pool() as pool:
        results = pool.starmap(on_task, [(name, options.seeds) for name in names], 1)
    report(dict(zip(names, results, strict=True)))


if __name__ == "__main__":
    main()
