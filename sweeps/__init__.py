"""Run packtune sweeps. These names are the public interface; `packtune.*` is internal."""

from packtune.errors import BadInput, SweepError
from packtune.sweeps.api import export, load_policy, run
from packtune.sweeps.envs.torch_env import TorchEnv

__all__ = ["BadInput", "SweepError", "TorchEnv", "export", "load_policy", "run"]
