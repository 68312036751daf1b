"""Random search, Optuna, halving and PBT, by the held-out score of each one's winner.

Every method trains configs on 2 seeds, and its winner is then trained on 5 seeds that it never saw.
Halving is measured at under half of the others' env steps, and again at about as many.
PBT's winner is its schedule, which the held-out seeds follow from the start.

Usage: search_methods.py [PATTERN], where the pattern picks cases by 'ENV METHOD'.
"""

import contextlib
import itertools
import re
import sys
import tempfile

import pandas as pd
from timing import machine, print_table

import sweeps
from packtune.cluster.embedded.start import embedded_ray
from packtune.resources.machines.nodes import this_machine

STEPS = {
    "packtune/CartPole-v1": 24_000,
    "packtune/Acrobot-v1": 36_000,
    "packtune/Pendulum-v1": 54_000,
}
PARAMS = {
    "lr": {"loguniform": [1e-5, 1e-1]},
    "gamma": {"one_minus_loguniform": [0.7, 0.999]},
    "lambda": {"one_minus_loguniform": [0.5, 0.99]},
    "clip_param": {"uniform": [0.05, 0.5]},
    "entropy_coeff": {"loguniform": [1e-4, 1e-1]},
    "use_kl_loss": False,
    "vf_clip_param": None,
    "normalize_rewards": True,
    "num_gpus": 0,
    "num_envs_per_env_runner": 16,
    "train_batch_size": 1024,
    "minibatch_size": 256,
    "num_epochs": 4,
    "fcnet_hiddens": [32, 32],
}
ONE_RUNG = {"method": "optuna", "halving": {"factor": 4, "rungs": 1}}
TWO_RUNGS = {"method": "optuna", "halving": {"factor": 3, "rungs": 2}}
# A method with equal steps extends the folder of the one with half.
METHODS = {
    "random": {"method": "random", "samples": 24},
    "Optuna": {"method": "optuna", "samples": 24},
    "PBT": {"method": "pbt", "population": 24},
    "one rung, half the steps": ONE_RUNG | {"samples": 24},
    "one rung, equal steps": ONE_RUNG | {"samples": 56},
    "two rungs, half the steps": TWO_RUNGS | {"samples": 32},
    "two rungs, equal steps": TWO_RUNGS | {"samples": 72},
}
SEARCH_SEEDS, GENERATIONS = (0, 1, 2), 6


def trials(scratch: str, pattern: str) -> list[dict]:
    rows = []
    for env, seed, method in itertools.product(STEPS, SEARCH_SEEDS, METHODS):
        # No Acrobot episode has ended by the first of two rungs, so nothing would be pruned there.
        if re.search(pattern, case := f"{env} {method}") and "Acrobot-v1 two" not in case:
            spec = {"env": env, "params": PARAMS, "search": METHODS[method] | {"seed": seed}}
            spec["search"] |= {"objective": "score"}
            spec["search"] |= {"interval": STEPS[env] // GENERATIONS} if method == "PBT" else {}
            spec |= {"seeds": 2, "stop": {"steps": STEPS[env], "window": 16}, "loggers": []}
            spec |= {"checks": {"confirm_seeds": 5, "finalists": 1}}
            sweep = sweeps.run(spec, f"{scratch}/{env}/{seed}/{method.partition(',')[0]}")
            best, searched = sweep.configs.iloc[0], sweep.runs[~sweep.runs["held_out"]]
            scores = {"searched": best["score"], "held_out": best["confirmed_score"]}
            rows.append({"env": env, "method": method, "steps": searched["steps"].sum()} | scores)
            print(rows[-1], file=sys.stderr, flush=True)
    return rows


def main() -> None:
    with contextlib.ExitStack() as lifetime:
        lifetime.enter_context(embedded_ray(this_machine()))
        scratch = lifetime.enter_context(tempfile.TemporaryDirectory())
        results = pd.DataFrame(trials(scratch, "".join(sys.argv[1:])))
    print(machine())
    print_table(
        ["env", "method", "env steps", "score in the search", "held out", "by search seed"],
        [
            [
                env,
                method,
                f"{rows['steps'].mean() / 1e6:.2f}M",
                f"{rows['searched'].mean():.0f}",
                f"{rows['held_out'].mean():.0f}",
                ", ".join(f"{score:.0f}" for score in rows["held_out"]),
            ]
            for (env, method), rows in results.groupby(["env", "method"], sort=False)
        ],
    )


if __name__ == "__main__":
    main()
