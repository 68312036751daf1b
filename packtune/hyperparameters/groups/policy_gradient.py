"""The parameters of the fused engine's on-policy algorithms."""

import math
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.footprint import NetSize
from packtune.hyperparameters.groups.actor_critic import PolicyNetParams
from packtune.hyperparameters.groups.critic import CriticParams
from packtune.hyperparameters.groups.masks import MaskParams
from packtune.hyperparameters.groups.stackable import SingleRateParams
from packtune.hyperparameters.parameter import Condition, Refusal, equals, number, shape
from packtune.hyperparameters.values import (
    Flag,
    Limit,
    NonNegative,
    Number,
    OptionalCount,
    OptionalNumber,
)

_NORMALISES = equals("normalize_rewards", True)
_IS_PLAIN_MLP = Condition(
    "model is mlp, with no LSTM or critic", lambda p: p.is_all_mlp and not p.use_lstm
)


class PolicyGradientParams(PolicyNetParams, CriticParams, MaskParams, SingleRateParams):
    """Parameters of algorithms that sample a batch with a stochastic policy and train on it."""

    use_lstm: bool = False  # Fixed, for the algorithms that do not declare it.

    adaptive_gamma: Flag = number(
        False,
        "Each iteration moves `gamma` 2% of the way to 1 - 1/(3h), where h is the 80th percentile "
        "length of the last 100 episodes that reached `max_return`. `history.discount` follows it.",
    )
    max_return: OptionalNumber = number(
        None,
        "The return of a solved episode; the highest so far if `null`.",
        equals("adaptive_gamma", True),
    )
    normalize_observations: Flag = shape(
        False, "By their running mean and variance, clipped to ±10."
    )

    weight_decay: NonNegative = number(0.0, "As in `torch.optim.Adam`.")
    max_minibatch_size: OptionalCount = shape(
        None, "The gradient of a larger minibatch is summed from equal pieces, to save memory."
    )

    weight_init: Literal["uniform", "orthogonal"] = number(
        "uniform",
        "`orthogonal` has gains of √2, 0.01 for the policy's head and 1 for the value's.",
        _IS_PLAIN_MLP,
    )
    scale_actions: Flag = shape(
        True,
        "For Box actions: whether the policy's [-1, 1] spans the box, or is only clipped to it.",
    )
    log_std_init: Annotated[Number, Field(ge=-20, le=20)] = number(
        0.0, "For Box actions: the log deviation with which the policy starts."
    )

    normalize_rewards: Flag = shape(
        False, "Divide rewards by the running deviation of the discounted return."
    )
    normalized_reward_limit: Limit = number(10.0, "Clips normalised rewards.", _NORMALISES)
    reset_returns: Flag = shape(
        True, "Whether that discounted return starts anew with each episode.", _NORMALISES
    )

    @classmethod
    def defaults_beside(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        apart = {"vf_share_layers": False} if values.get("critic") else {}
        return super().defaults_beside(values) | apart

    @property
    def piece_rows(self) -> int:
        """The samples that go through the nets at once: a minibatch, or an equal piece of one."""
        rows = self.minibatch_rows
        return math.ceil(rows / math.ceil(rows / (self.max_minibatch_size or rows)))

    @property
    def largest_pass(self) -> int:
        return self.piece_rows

    @property
    def passes(self) -> float:
        """The advantages take a further pass of the value net, which is half of `net_size`."""
        return (super().passes + self.batch_rows / 2) * self._encoders

    @property
    def _encoders(self) -> float:
        """The part of `net_size` that is computed. It counts two MLPs even if they are one."""
        return 0.5 if self.vf_share_layers and self.model == "mlp" else 1

    def updates_in(self, epochs: int) -> int:
        """The optimiser's steps in a batch's first `epochs`.

        As in RLlib, a minibatch may take rows from the end of one epoch and the start of the next.
        """
        return math.ceil(epochs * self.batch_rows / self.minibatch_rows)

    def net_size(self, env: EnvFacts) -> NetSize:
        size = super().net_size(env)
        has_two_cnns = env.images and self.model != "mlp" and not self.vf_share_layers
        return NetSize(*(2 * each for each in size)) if has_two_cnns else size

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.critic and self.vf_share_layers:
            yield Refusal(
                ("vf_share_layers", "critic"),
                "a critic has an encoder of its own: set vf_share_layers to false",
            )
        for name in ("log_std_init", "scale_actions"):
            if env and not env.axes and name in self.changed():
                yield Refusal((name,), f"{name} needs an env with Box actions", is_harmless=True)
        if self.num_envs_per_env_runner > self.train_batch_size:
            yield Refusal(
                ("num_envs_per_env_runner", "train_batch_size"),
                f"one step of {self.num_envs_per_env_runner} envs is more than train_batch_size "
                f"{self.train_batch_size}",
            )
