"""What `init` and `tune` write for a goal env: hindsight replay, and a ranking by success."""

import sys
from typing import Any

from packtune.analysis.display import printable
from packtune.envs.inspection.needs import outcome_metrics
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.search_spaces.configs import RunEnv
from packtune.search_spaces.schema.spec import Spec

HER_COMMENT = "hindsight replay, since the env has goals"
SUCCESS_COMMENT = "ranks by the trained policy's success rate"
SHORT_HORIZONS = "gamma: {grid: [0.9, 0.98]}"
"""What `init` searches in place of the usual discounts, since a relabelled goal is seldom far."""
_SUCCESS_KEYS = "is_success", "success"


def hindsight_algorithm(env: EnvFacts) -> str | None:
    """The algorithm to train a goal env with, if hindsight replay can be used on it."""
    if not env.goals or env.goals.fault:
        return None
    return "DQN" if env.actions == "discrete" else "SAC" if env.has_bounded_box else None


def goal_params(spec: Spec, env: EnvFacts) -> dict[str, Any]:
    """Turn `her` on where that works. Warns of a goal env on which it cannot be."""
    if not env.goals or "her" in spec.params:
        return {}
    if fault := env.goals.fault:
        print(printable(f"warning: the spec has no hindsight replay, as {fault}"), file=sys.stderr)
        return {}
    return {"her": True} if issubclass(spec.params_class, ReplayParams) else {}


def success_search(spec: Spec, env: RunEnv) -> dict[str, Any]:
    """The keys of `search` that rank a goal env by success, if its `info` reports that."""
    if not env.facts.goals or spec.search.objective:
        return {}
    metrics = outcome_metrics(env, spec.recovery.stall_seconds)
    found = (each for each in metrics if each.name in _SUCCESS_KEYS)
    return {"objective": success.evaluation_column} if (success := next(found, None)) else {}
