"""Deep Q-learning (Mnih et al. 2015), with RLlib's names and defaults."""

from collections.abc import Iterator

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.learning_rate import LearningRateParams
from packtune.algorithms.off_policy import ReplayParams
from packtune.algorithms.refusal import Refusal


class DQNParams(ReplayParams, LearningRateParams):
    algorithm = "DQN"

    lr = 5e-4
    grad_clip = 40.0
    train_batch_size = 32

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and env.actions != "discrete":
            yield Refusal(("algorithm",), "DQN needs an env with Discrete actions")
