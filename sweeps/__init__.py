"""Run packtune sweeps, and use their winners. `import packtune` offers the same names."""

from packtune import BadInput, SweepError, TorchEnv, export, extend, load_policy, run

__all__ = ["BadInput", "SweepError", "TorchEnv", "export", "extend", "load_policy", "run"]
