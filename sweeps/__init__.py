"""Run packtune sweeps, and use their winners. `import packtune` offers the same names."""

from packtune import (
    DQN,
    PPO,
    SAC,
    TD3,
    BadInput,
    Run,
    SweepError,
    TorchEnv,
    export,
    extend,
    load_policy,
    number,
    run,
    shape,
    tune,
)

__all__ = [
    "DQN",
    "PPO",
    "SAC",
    "TD3",
    "BadInput",
    "Run",
    "SweepError",
    "TorchEnv",
    "export",
    "extend",
    "load_policy",
    "number",
    "run",
    "shape",
    "tune",
]
