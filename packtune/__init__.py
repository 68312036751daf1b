"""Fast, reproducible reinforcement-learning sweeps on Ray Tune.

The names in `__all__` are the public interface. Each is imported when it is first used, so this
import is instant. The modules below `packtune` are internal.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from packtune.analysis.checks.verdicts import Verdict
    from packtune.analysis.comparison.comparing import compare_sweeps
    from packtune.analysis.sweep import (
        Sweep,
        check,
        compare,
        importances,
        load,
        load_many,
        probability_better,
    )
    from packtune.api import expand, export, extend, load_policy, plan, run, tune
    from packtune.engines.own.functions.run import Run
    from packtune.envs.torch_env import TorchEnv
    from packtune.errors import BadInput, SweepError
    from packtune.hyperparameters.parameter import number, shape
    from packtune.hyperparameters.subclassing import DQN, PPO, SAC, TD3

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "BadInput",
    "Run",
    "Sweep",
    "SweepError",
    "TorchEnv",
    "Verdict",
    "check",
    "compare",
    "compare_sweeps",
    "expand",
    "export",
    "extend",
    "importances",
    "load",
    "load_many",
    "load_policy",
    "number",
    "plan",
    "probability_better",
    "run",
    "shape",
    "tune",
]

_NAMES_BY_MODULE = {
    "analysis.sweep": "Sweep check compare importances load load_many probability_better",
    "analysis.comparison.comparing": "compare_sweeps",
    "analysis.checks.verdicts": "Verdict",
    "api": "TorchEnv expand export extend load_policy plan run tune",
    "engines.own.functions.run": "Run",
    "errors": "BadInput SweepError",
    "hyperparameters.parameter": "number shape",
    "hyperparameters.subclassing": "PPO DQN SAC TD3",
}


def __getattr__(name: str) -> Any:
    for module, names in _NAMES_BY_MODULE.items():
        if name in names.split():
            return getattr(importlib.import_module(f"{__name__}.{module}"), name)
    raise AttributeError(f"module 'packtune' has no attribute '{name}'")


def __dir__() -> list[str]:
    return sorted([*globals(), *__all__])
