"""Run packtune sweeps, and use their winners. `import packtune` offers the same names."""

import functools

import packtune
from packtune import BadInput, Run, SweepError, TorchEnv, extend, load_policy, run

# A program may rely on the files that the first release wrote under this name.
export = functools.wraps(packtune.export)(functools.partial(packtune.export, onnx=False))

__all__ = ["BadInput", "Run", "SweepError", "TorchEnv", "export", "extend", "load_policy", "run"]
