"""The memory that one run holds, by its engine's and its algorithm's estimates."""

from packtune.algorithms.values import MIB
from packtune.search_spaces.configs import Footprint, Run

_EMULATOR = 4 * MIB


def engine_footprint(run: Run) -> Footprint:
    return run.config.engine.footprint(run.params, run.env.facts)


def host_bytes(run: Run) -> int:
    """What stays in host memory on any device. A buffer is there twice during a checkpoint."""
    env = run.env.facts
    emulators = run.params.num_envs_per_env_runner * _EMULATOR if env.threaded else 0
    return 2 * run.params.host_buffer(env).size + emulators
