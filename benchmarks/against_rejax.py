"""32 runs of PPO on gymnax's CartPole, as whole commands, in packtune and in Rejax.

Both use the same gymnax, Rejax's loss, every core, and a greedy evaluation of each final policy.
It fails unless packtune is at least as fast, cold and warm, and scores no worse at any rate.
"""

import sys
import tempfile

import numpy as np
from contenders import REFERENCE, Result, ours, peer, peer_python
from reference_sweep import COLD, WARM, print_results
from timing import machine

# Student's t for 99% on one side with 14 degrees of freedom, since there are four comparisons.
T_99 = 2.624
AS_IN_REJAX = {
    "use_kl_loss": False,
    "vf_clip_param": None,
    "vf_change_limit": 0.3,
    "advantage_scope": "minibatch",
    "weight_init": "orthogonal",
}
SPEC = REFERENCE | {
    "env": "gymnax/CartPole-v1",
    "params": REFERENCE["params"] | AS_IN_REJAX,
    "final_evaluation": {"episodes": 20},
}


def by_evaluation(result: Result) -> Result:
    result.runs["score"] = result.runs["evaluation.score"]
    return result


def shortfalls(own: Result, theirs: Result) -> list[str]:
    mine, other = (each.runs.groupby("lr")["score"].agg(["mean", "sem"]) for each in (own, theirs))
    is_worse = other["mean"] - mine["mean"] > T_99 * np.hypot(mine["sem"], other["sem"])
    faults = [f"scores worse at lr {rate}" for rate in is_worse[is_worse].index]
    faults += ["takes longer"] * (own.timing.seconds > theirs.timing.seconds)
    return faults + ["has a lower steady rate"] * bool(own.rate < theirs.rate)


def main() -> None:
    print(machine())
    python, results, faults = peer_python("rejax"), {}, []
    with tempfile.TemporaryDirectory() as cache:
        for name, other in (COLD, "Rejax, cold"), (WARM, "Rejax"):
            results[name] = by_evaluation(ours(SPEC, cache=cache))
            results[other] = peer(
                "rejax_ppo.py", SPEC, python, {"JAX_COMPILATION_CACHE_DIR": cache}
            )
            faults += [f"{name}: {each}" for each in shortfalls(results[name], results[other])]
    print_results(results)
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
