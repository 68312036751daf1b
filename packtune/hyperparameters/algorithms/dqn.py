"""Deep Q-learning (Mnih et al. 2015), with RLlib's names and defaults."""

from collections.abc import Iterator
from typing import Literal

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.masks import MaskParams
from packtune.hyperparameters.groups.off_policy import ReplayParams
from packtune.hyperparameters.groups.stackable import SingleRateParams
from packtune.hyperparameters.parameter import Refusal, number, shape
from packtune.hyperparameters.values import Count, Flag, UnitInterval


class DQNParams(ReplayParams, MaskParams, SingleRateParams):
    algorithm = "DQN"

    lr = 5e-4
    grad_clip = 40.0
    train_batch_size = 32

    double_q: Flag = shape(
        True, "The trained net picks the next action that the target net values."
    )
    dueling: Flag = shape(True, "Q is a state's value plus an advantage for each action.")
    td_error_loss_fn: Literal["huber", "mse"] = shape("huber", "The loss on Q's error.")
    initial_epsilon: UnitInterval = number(1.0, "The chance of a random action, at first.")
    final_epsilon: UnitInterval = number(0.05, "Where that chance ends.")
    epsilon_steps: Count = number(10_000, "The steps over which it moves there, in a line.")

    @property
    def passes(self) -> float:
        """Its net is half of `net_size`. The target net, and `double_q`, add a pass each."""
        return (4 + self.double_q) / 2 * self.updates * self.minibatch_rows

    def epsilon(self, steps: int) -> float:
        change = self.final_epsilon - self.initial_epsilon
        return self.initial_epsilon + change * min(steps / self.epsilon_steps, 1)

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and env.actions != "discrete":
            yield Refusal(("algorithm",), "DQN needs an env with Discrete actions")
