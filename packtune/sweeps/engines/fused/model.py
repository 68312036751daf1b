"""What the fused engine asks of a policy and its value net."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.parameters import Params


class Heads(NamedTuple):
    """The policy's outputs [runs, outputs, samples], and values [runs, samples]."""

    outputs: Tensor
    values: Tensor
    auxiliary_values: Tensor | None = None


class Layout(NamedTuple):
    """`free_outputs` are learnt constants that follow the policy's `outputs`: a log deviation that
    ignores the observation. `phasic` adds PPG's auxiliary value head to the policy's net, and keeps
    the true value head's gradient out of shared features."""

    outputs: int
    free_outputs: int = 0
    shared: bool = False
    phasic: bool = False

    @staticmethod
    def of(params: Params, env: EnvFacts) -> "Layout":
        deviations = env.action_size if env.actions == "continuous" else 0
        free = deviations if params["free_log_std"] else 0
        outputs = env.action_size + deviations - free
        return Layout(outputs, free, params["vf_share_layers"], "n_pi" in params)


class Model(Protocol):
    """Weights are [runs, size], observations [runs, samples, features]. A model holds no weights
    of its own, and computes in the dtype of those that it is given."""

    size: int

    def initial(self, generator: np.random.Generator) -> np.ndarray: ...

    def forward(self, weights: Tensor, observations: Tensor) -> Heads: ...

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """The policy's outputs alone, with the weights unpacked once for many calls."""

    def values(self, weights: Tensor, observations: Tensor) -> Tensor: ...

    def value_weights(self) -> Tensor:
        """[size]: true for the weights on which only the true value depends."""

    def named_policy(self, weights: Tensor) -> dict[str, Tensor]:
        """What one run needs to act, by name."""

    def runs_in_cache(self, samples: int) -> int:
        """How many runs a CPU should train at a time."""
