"""The tasks on which search methods are compared: an algorithm, an env and a run's steps.

Each searches its algorithm's built-in space, on top of `preset: fast`, and ranks by a greedy
evaluation. `method: auto` was developed on the first eight alone. Keep it so: a change that is
chosen by looking at the others makes their figures worthless.
"""

from functools import cached_property
from typing import Any

from packtune.hyperparameters.presets import Task
from packtune.hyperparameters.spaces import SPACES
from packtune.search_spaces.configs import UNEXAMINED
from packtune.search_spaces.schema.axes import Axis
from packtune.sweeps.preparation.prepared import PreparedSweep
from packtune.sweeps.preparation.preparing import prepare


class SearchTask:
    def __init__(self, algorithm: str, env: str, steps: int) -> None:
        self.algorithm, self.env, self.steps = algorithm, env, steps
        self.name = f"{algorithm}-{env.rpartition('-')[0]}"

    def spec(self, **search: Any) -> dict[str, Any]:
        return {
            "env": self.env,
            "algorithm": self.algorithm,
            "preset": "fast",
            "params": SPACES[self.algorithm](Task(UNEXAMINED, {}, self.steps)),
            "search": search,
            "stop": {"steps": self.steps},
            "loggers": [],
        }

    @cached_property
    def prepared(self) -> PreparedSweep:
        return prepare(self.spec(method="random", samples=1))

    @cached_property
    def axes(self) -> dict[str, Axis]:
        return dict(sorted(self.prepared.spec.params.items()))

    @cached_property
    def preset(self) -> dict[str, Any]:
        """The first guess that every method gets."""
        (config,) = prepare(self.spec() | {"params": {}}).configs
        return {name: getattr(config.params, name) for name in self.axes}

    def sample_at(self, quantiles) -> dict[str, Any]:
        pairs = zip(self.axes.items(), quantiles, strict=True)
        return {name: axis.at(min(max(float(q), 0), 1 - 1e-9)) for (name, axis), q in pairs}

    def quantiles(self, sample) -> list[float]:
        return [axis.quantile(sample[name]) for name, axis in self.axes.items()]


DEVELOPED_ON = [
    SearchTask("PPO", "CartPole-v1", 10_240),
    SearchTask("PPO", "Pendulum-v1", 32_000),
    SearchTask("DQN", "CartPole-v1", 10_000),
    SearchTask("SAC", "Pendulum-v1", 4_000),
    SearchTask("PPO", "FrozenLake8x8-v1", 40_000),
    SearchTask("PPO", "InvertedDoublePendulum-v5", 14_000),
    SearchTask("DQN", "Acrobot-v1", 8_000),
    SearchTask("SAC", "InvertedPendulum-v5", 4_000),
]
UNSEEN = [
    SearchTask("PPO", "Acrobot-v1", 16_000),
    SearchTask("PPO", "Hopper-v5", 10_240),
    SearchTask("PPO", "InvertedPendulum-v5", 10_240),
    SearchTask("PPO", "Reacher-v5", 14_000),
    SearchTask("DQN", "FrozenLake-v1", 6_000),
    SearchTask("DQN", "LunarLander-v3", 8_000),
    SearchTask("SAC", "Reacher-v5", 3_000),
    SearchTask("SAC", "InvertedDoublePendulum-v5", 3_000),
]
TASKS = {task.name: task for task in DEVELOPED_ON + UNSEEN}
