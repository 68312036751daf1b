"""Estimates the memory that one run needs, from its engine's and its algorithm's figures."""

from packtune.hyperparameters.values import MIB
from packtune.search_spaces.configs import Footprint, Run

_EMULATOR_BYTES = 4 * MIB


def engine_footprint(run: Run) -> Footprint:
    return run.config.engine.footprint(run.params, run.env.facts)


def host_bytes(run: Run) -> int:
    """The host memory that a run's buffer and emulators need, whichever device trains it.

    The buffer counts twice, since it is copied while a checkpoint is written.
    """
    env = run.env.facts
    emulators = run.params.num_envs_per_env_runner * _EMULATOR_BYTES if env.threaded else 0
    return 2 * run.params.host_buffer(env).size + emulators
