"""Soft actor-critic (Haarnoja et al. 2018), with RLlib's names and defaults."""

from collections.abc import Iterator
from typing import ClassVar

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.masks import MaskParams
from packtune.hyperparameters.groups.off_policy import TwinCriticParams
from packtune.hyperparameters.parameter import Refusal, equals, number, shape
from packtune.hyperparameters.values import Flag, OptionalNumber, Positive

_TUNES = equals("tune_alpha", True)


class SACParams(TwinCriticParams, MaskParams):
    algorithm = "SAC"
    supports_masks = False
    missing_parameter_hints: ClassVar = {
        "lr": "SAC has no single rate; set actor_lr, critic_lr and alpha_lr"
    }

    initial_alpha: Positive = number(1.0, "The temperature: the weight of the policy's entropy.")
    tune_alpha: Flag = shape(True, "Whether the temperature is learnt, or stays as it began.")
    alpha_lr: Positive = number(3e-4, "The temperature's learning rate.", _TUNES)
    target_entropy: OptionalNumber = number(
        None, "The entropy that it steers to; minus the number of action axes if `null`.", _TUNES
    )

    @property
    def passes(self) -> float:
        """`net_size` is four nets. An update takes 9 passes for the critics and 7 for the actor."""
        return (9 + 7) / 4 * self.updates * self.minibatch_rows

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and env.actions == "other":
            yield Refusal(("algorithm",), "SAC needs an env with Box or Discrete actions")
