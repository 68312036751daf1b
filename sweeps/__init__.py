"""Run packtune sweeps, and use their winners. `import packtune` offers the same names."""

from packtune import BadInput, Run, SweepError, TorchEnv, export, extend, load_policy, run, tune

__all__ = [
    "BadInput",
    "Run",
    "SweepError",
    "TorchEnv",
    "export",
    "extend",
    "load_policy",
    "run",
    "tune",
]
