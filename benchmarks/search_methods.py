"""Random search, Optuna, and Optuna with halving, by the held-out score of each one's winner.

Every method trains configs on 2 seeds, and its winner is then trained on 5 seeds that it never saw.
Halving is measured at under half of the others' env steps, and again at about as many.
"""

import contextlib
import sys
import tempfile

import pandas as pd
from timing import machine, print_table

import sweeps
from packtune.resources.nodes import this_machine
from packtune.sweeps.embedded_ray import embedded_ray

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
HALVING = {"method": "optuna", "halving": True}
# By name: the folder and the search. The last extends the one before it.
METHODS = {
    "random": ("random", {"method": "random", "samples": 24}),
    "Optuna": ("optuna", {"method": "optuna", "samples": 24}),
    "halving, half the steps": ("halving", HALVING | {"samples": 32}),
    "halving, equal steps": ("halving", HALVING | {"samples": 72}),
}
SEARCH_SEEDS = (0, 1, 2)


def trials(scratch: str) -> list[dict]:
    rows = []
    for env, steps in STEPS.items():
        for seed in SEARCH_SEEDS:
            for method, (folder, search) in METHODS.items():
                spec = {"env": env, "params": PARAMS, "seeds": 2, "search": search | {"seed": seed}}
                spec |= {"stop": {"steps": steps, "window": 16}, "loggers": []}
                spec |= {"checks": {"confirm_seeds": 5, "finalists": 1}}
                sweep = sweeps.run(spec, f"{scratch}/{env}/{seed}/{folder}")
                best, searched = sweep.configs.iloc[0], sweep.runs[~sweep.runs["held_out"]]
                scores = {"searched": best["score"], "held_out": best["confirmed_score"]}
                rows.append(
                    {"env": env, "method": method, "steps": searched["steps"].sum()} | scores
                )
                print(rows[-1], file=sys.stderr, flush=True)
    return rows


def main() -> None:
    with contextlib.ExitStack() as lifetime:
        lifetime.enter_context(embedded_ray(this_machine()))
        results = pd.DataFrame(trials(lifetime.enter_context(tempfile.TemporaryDirectory())))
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
