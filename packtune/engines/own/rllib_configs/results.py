"""Reads the score, policies' returns and callbacks' metrics from the result of RLlib's `train`."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import ray.rllib.utils.metrics
import ray.tune.result

from packtune.errors import close_name

_RLLIBS = {
    value
    for module in (ray.rllib.utils.metrics, ray.tune.result)
    for value in vars(module).values()
    if isinstance(value, str)
}
_RLLIBS_PREFIXES = ("num_", "time_", "iterations_", "env_to_module_", "rlmodule_")
_LISTED = 20


def _finite(value: Any) -> np.ndarray:
    """Wrap a finite number in an array. Anything else, as before any episode ends, gives none."""
    is_number = isinstance(value, int | float | np.number) and math.isfinite(value)
    return np.array([value] if is_number else [], float)


class Result:
    """The numbers in one result of RLlib's `train`, each as an array with one value or none."""

    def __init__(self, result: Mapping[str, Any]) -> None:
        self._result, self._sampled = result, result.get("env_runners", {})
        self.steps = int(self._sampled.get("num_env_steps_sampled_lifetime", 0))
        self.score = _finite(self._sampled.get("episode_return_mean"))
        evaluated = result.get("evaluation", {}).get("env_runners", {})
        self.evaluation_score = _finite(evaluated.get("episode_return_mean"))
        means = self._sampled.get("module_episode_returns_mean", {})
        self.policy_returns = {str(name): _finite(mean) for name, mean in means.items()}

    def metric(self, name: str) -> np.ndarray:
        """Look up a metric: a policy's return, or a value that a callback has logged."""
        logged = self._sampled.get(name, self._result.get(name))
        return self.policy_returns.get(name, _finite(logged))

    @property
    def logged_names(self) -> set[str]:
        """The names that could serve as metrics: the policies', and those that callbacks logged."""
        names = (str(name) for each in (self._sampled, self._result) for name in each)
        names = (n for n in names if n not in _RLLIBS and not n.startswith(_RLLIBS_PREFIXES))
        return {name for name in (*self.policy_returns, *names) if len(self.metric(name))}


def never_logged(name: str, logged: Collection[str]) -> str:
    listed = ", ".join(sorted(logged)[:_LISTED]) or "nothing"
    hint = close_name(name, logged)
    return f"no policy or callback gave the metric '{name}'; they gave {listed}" + (
        f"; {hint}" if hint else ""
    )
