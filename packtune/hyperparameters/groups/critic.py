"""The parameter of algorithms whose value or Q nets may be a module of the user's."""

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.parameter import shape
from packtune.hyperparameters.values import Critic


class CriticParams(AlgorithmParams):
    critic: Critic = shape(
        None,
        "`file.py:Class`: [a module of your own](../guides/algorithms.md#your-own-critic) for the "
        "value or Q nets. With `null` they are built as the policy's net is.",
    )
