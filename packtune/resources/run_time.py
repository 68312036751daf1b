"""How long runs take to train on one CPU core: by a model alone, or with this machine's timings."""

from typing import NamedTuple

from packtune.resources.costs import estimated_cost
from packtune.search_spaces.configs import Config

_PYTHON_ENV_SECONDS = 30e-6


class RunTime(NamedTuple):
    """The seconds of a stack's training: those that its runs share, and those of each one."""

    shared: float
    each: float

    def of_stack(self, runs: float) -> float:
        return self.shared + runs * self.each


def modelled_time(config: Config, steps: int) -> RunTime:
    """The time of `steps` on the config's first env. It reads no clock, so a search may use it."""
    facts = config.env.facts
    return _with_env_step(config, steps, 0 if facts.is_vector else _PYTHON_ENV_SECONDS)


def expected_time(config: Config, steps: int) -> RunTime:
    """As `modelled_time`, with the env's step as it was timed on this machine."""
    facts = config.env.facts
    return _with_env_step(config, steps, 0 if facts.is_vector else facts.step_time.seconds)


def _with_env_step(config: Config, steps: int, seconds: float) -> RunTime:
    cost = estimated_cost(config.runs([0])[0], on_gpu=False)
    iterations = steps / config.params.batch_rows
    return RunTime(iterations * cost.seconds, iterations * cost.seconds_per_run + steps * seconds)
