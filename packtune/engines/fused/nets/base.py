"""The interface that a stack's policy and value nets implement."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor


class Heads(NamedTuple):
    """A net's results: the policy's outputs [runs, outputs, samples] and values [runs, samples].

    For a user's loss, the descent adds the minibatch's `observations`, [runs, samples, features].
    """

    outputs: Tensor
    values: Tensor
    auxiliary_values: Tensor | None = None
    observations: Tensor | None = None


class HeadLayout(NamedTuple):
    """Which heads a net has.

    `free_outputs` are learnt constants that follow the policy's `outputs`: a log deviation that
    ignores the observation. With `shared`, policy and value have one encoder. `auxiliary_value`
    adds a second value head to the policy's net, and keeps the first one's gradient out of it.
    With `cells`, an LSTM of that size comes before the heads, and learns on sequences. The
    last `value_features` of an observation are kept from the policy.
    """

    outputs: int
    free_outputs: int = 0
    shared: bool = False
    auxiliary_value: bool = False
    cells: int = 0
    sequence_length: int = 1
    value_features: int = 0


TWIN_HEADS = HeadLayout(outputs=1)
"""The two Q nets of SAC and TD3, as the two towers of one net, with one head each."""


class Net(Protocol):
    """Computes the policy and value of every run of a stack.

    It holds no weights: they are given as [runs, size], and it computes in their dtype.
    Observations are [runs, samples, features].
    """

    size: int

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        """Draw one run's initial weights, [size]."""

    def forward(self, weights: Tensor, observations: Tensor) -> Heads: ...

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """Returns a function from observations to the policy's outputs alone.

        The weights are unpacked once, for many calls.
        """

    def values(self, weights: Tensor, observations: Tensor) -> Tensor: ...

    def value_weights(self) -> Tensor:
        """A mask [size] of the weights that affect the main value head and nothing else."""

    def log_std_biases(self, weights: Tensor, axes: int) -> Tensor:
        """A view of the biases of the log deviations in one run's weights, for `log_std_init`."""

    def named_policy(self, weights: Tensor) -> dict[str, Tensor]:
        """The weights that one run needs to act, by name, for its policy file."""

    def set_named_policy(self, weights: Tensor, named: dict[str, Tensor]) -> None:
        """The reverse of `named_policy`, in place."""

    def runs_in_cache(self, samples: int) -> int:
        """How many runs a CPU should train at a time, so that their activations fit its cache."""
