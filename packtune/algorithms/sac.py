"""Soft actor-critic (Haarnoja et al. 2018), with RLlib's names and defaults."""

from collections.abc import Iterator
from typing import ClassVar

from packtune.algorithms.env_facts import EnvFacts
from packtune.algorithms.off_policy import ReplayParams
from packtune.algorithms.parameter import number
from packtune.algorithms.refusal import Refusal
from packtune.algorithms.values import Positive


class SACParams(ReplayParams):
    algorithm = "SAC"
    missing_parameter_hints: ClassVar = {
        "lr": "SAC has no single rate; set actor_lr, critic_lr and alpha_lr"
    }

    train_batch_size = 256
    tau = 0.005
    target_network_update_freq = 0
    replay_capacity = 1_000_000
    num_steps_sampled_before_learning_starts = 1500

    actor_lr: Positive = number(3e-5, "The policy's learning rate.")
    critic_lr: Positive = number(3e-4, "The Q nets' learning rate.")
    alpha_lr: Positive = number(3e-4, "The temperature's learning rate.")

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and env.actions == "other":
            yield Refusal(("algorithm",), "SAC needs an env with Box or Discrete actions")
