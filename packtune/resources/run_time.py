"""How long runs take to train on one CPU core: by a model alone, or with this machine's timings."""

import math
from typing import NamedTuple

from packtune.resources.costs import estimated_cost
from packtune.search_spaces.configs import Config
from packtune.search_spaces.schema.sections import Stop

_PYTHON_ENV_SECONDS = 30e-6


class RunTime(NamedTuple):
    """The seconds of a stack's training: those that its runs share, and those of each one."""

    shared: float
    each: float

    def of_stack(self, runs: float) -> float:
        return self.shared + runs * self.each


class Pace(NamedTuple):
    """The modelled seconds of one env step of a lone run. A record keeps it, for the `cost` column.

    `learning` is spent only after the first `warm_up` steps. An iteration has `batch` steps.
    """

    sampling: float
    learning: float
    warm_up: int
    batch: int

    def cost(self, stop: Stop, steps_to_reward: float = math.nan) -> float:
        """The seconds until the run has used its budget, or has met `stop.reward` at that step."""
        steps = steps_of_budget(stop, self.batch)
        steps = steps_to_reward if steps_to_reward < steps else steps
        if steps == math.inf:
            return stop.seconds or math.nan
        seconds = steps * self.sampling + max(steps - self.warm_up, 0) * self.learning
        return min(seconds, stop.seconds or math.inf)


def steps_of_budget(stop: Stop, batch: int) -> float:
    """The steps that `stop` allows a run, in whole iterations. Infinite if it counts neither."""
    iterations = stop.iterations, stop.steps and math.ceil(stop.steps / batch)
    return batch * min(filter(None, iterations), default=math.inf)


def modelled_pace(config: Config) -> Pace:
    """The pace of `modelled_time`."""
    return Pace(modelled_time(config, 1).of_stack(1), 0, 0, config.params.batch_rows)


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
