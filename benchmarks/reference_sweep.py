"""The 32-run reference sweep as whole commands, beside Tune + RLlib, Stable-Baselines3 and Rejax.

Then where its time goes, a short sweep on the RLlib engine, and the engine by stack size.
It needs packtune[benchmarks].
"""

import argparse
import tempfile

import stack_sizes
from contenders import REFERENCE, Result, ours, peer, peer_python
from timing import machine, print_table

# Student's t for 95% with the 8 seeds of a learning rate.
T_95 = 2.365
WARM, COLD, RLLIB = "packtune", "packtune, cold", "Tune + RLlib"


def scores(result: Result) -> str:
    by_rate = result.runs.groupby("lr")["score"].agg(["mean", "sem"]).itertuples()
    return ", ".join(f"{row.mean:.0f} ±{T_95 * row.sem:.0f}" for row in by_rate)


def print_results(results: dict[str, Result]) -> None:
    ours = results[WARM].timing.seconds
    print_table(
        ["trainer", "wall clock", "x packtune's", "steps/s a core", "memory", "score by lr"],
        [
            [
                name,
                f"{result.timing.seconds:.1f} s",
                f"{result.timing.seconds / ours:.1f}",
                f"{result.rate:,.0f}",
                f"{result.timing.peak_memory / 1e9:.2f} GB",
                scores(result),
            ]
            for name, result in results.items()
        ],
    )


def profile() -> None:
    """Of a sweep's trial that ended last."""
    result = ours(REFERENCE)
    runs = result.runs[
        result.runs["trial_id"] == result.runs.loc[result.runs["ended"].idxmax(), "trial_id"]
    ]
    spent = (
        result.history[result.history["run_id"].isin(runs["run_id"])]
        .groupby("iteration")
        .max(numeric_only=True)
        .sum()
    )
    started, ended = (
        each.timestamp() - result.began for each in (runs["started"].min(), runs["ended"].max())
    )
    parts = {
        "start: imports, Ray, the trial's actor": started,
        "update": spent["learn_seconds"],
        "envs": spent["env_seconds"],
        "acting": spent["sample_seconds"] - spent["env_seconds"],
        "episodes, fingerprints, records, checkpoints": ended
        - started
        - spent["learn_seconds"]
        - spent["sample_seconds"],
        "end: stopping Ray, ranking, checks": result.timing.seconds - ended,
    }
    print_table(["part", "seconds"], [[name, f"{seconds:.1f}"] for name, seconds in parts.items()])


def sweep() -> None:
    rejax, results = peer_python("rejax"), {}
    with tempfile.TemporaryDirectory() as cache:
        for name in (COLD, WARM):
            results[name] = ours(REFERENCE, cache=cache)
        results["packtune, torch env"] = ours(REFERENCE, "env=packtune/CartPole-v1", cache=cache)
        results["`compile: eager`"] = ours(REFERENCE, "compile=eager")
        for name in ("`compile: torch`, cold", "`compile: torch`"):
            results[name] = ours(REFERENCE, "compile=torch", cache=cache)
        for name in ("Rejax, cold", "Rejax"):
            results[name] = peer(
                "rejax_ppo.py", REFERENCE, rejax, {"JAX_COMPILATION_CACHE_DIR": cache}
            )
    results["Stable-Baselines3"] = peer("sb3.py", REFERENCE)
    results[RLLIB] = peer("tune_rllib.py", REFERENCE)
    print_results(results)
    cold = results[RLLIB].timing.seconds / results[COLD].timing.seconds
    steady = results[WARM].rate / max(results[name].rate for name in ("Rejax", "Rejax, cold"))
    print(f"Cold, packtune is {cold:.1f}x {RLLIB}. Its steady rate is {steady:.2f}x Rejax's.")


def rllib_engine() -> None:
    short = REFERENCE | {"seeds": [1, 2], "stop": {"steps": 20_000}}
    theirs, own = (
        each.timing.seconds for each in (peer("tune_rllib.py", short), ours(short, "engine=rllib"))
    )
    print(f"8 short runs: `engine: rllib` {own:.1f} s, {RLLIB} {theirs:.1f} s, {theirs / own:.2f}x")


PARTS = {"sweep": sweep, "profile": profile, "rllib": rllib_engine, "stacks": stack_sizes.main}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS)
    only = parser.parse_args().only
    print(machine())
    for part in [only] if only else PARTS:
        PARTS[part]()
