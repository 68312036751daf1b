"""The parameters of a recurrent (LSTM) policy."""

import math
from collections.abc import Iterator
from typing import Annotated

from pydantic import Field

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.footprint import NetSize
from packtune.hyperparameters.groups.actor_critic import MinibatchParams
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.hyperparameters.parameter import Refusal, equals, shape
from packtune.hyperparameters.values import Count, Flag, SmallCount

_USES_LSTM = equals("use_lstm", True)


class RecurrentParams(PolicyGradientParams, MinibatchParams):
    """Adds `use_lstm`. With it, minibatch sizes are rounded to whole sequences."""

    use_lstm: Flag = shape(
        False, "Put an [LSTM](../guides/algorithms.md#memory) between the MLP and its heads."
    )
    lstm_cell_size: Annotated[Count, Field(le=4096)] = shape(256, "The LSTM's units.", _USES_LSTM)
    max_seq_len: SmallCount = shape(
        20, "The steps through which a gradient flows back.", _USES_LSTM
    )

    @property
    def variant(self) -> str:
        return f"recurrent {self.algorithm}" if self.use_lstm else self.algorithm

    @property
    def sequence_length(self) -> int:
        if not self.use_lstm:
            return 1
        rows = super().minibatch_rows
        return min(self.max_seq_len, self.rollout_length, rows, self.max_minibatch_size or rows)

    @property
    def minibatch_rows(self) -> int:
        return round(super().minibatch_rows / self.sequence_length) * self.sequence_length

    @property
    def piece_rows(self) -> int:
        return math.ceil(super().piece_rows / self.sequence_length) * self.sequence_length

    def net_size(self, env: EnvFacts) -> NetSize:
        size = super().net_size(env)
        if not self.use_lstm:
            return size
        cells = self.lstm_cell_size
        weights = 2 * 4 * cells * (self.fcnet_hiddens[-1] + cells + 1)
        return NetSize(
            size.weights + weights, size.activations + 36 * cells, size.products + weights
        )

    def observation_bytes(self, env: EnvFacts) -> int:
        """The bytes stored for each observation, which include the LSTM's state at that step."""
        return super().observation_bytes(env) + (16 * self.lstm_cell_size if self.use_lstm else 0)

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.use_lstm and self.model != "mlp":
            yield Refusal(("use_lstm", "model"), f"use_lstm needs model mlp, not {self.model}")
        if self.use_lstm and self.critic:
            yield Refusal(("use_lstm", "critic"), "use_lstm takes no critic of your own")
