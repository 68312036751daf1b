"""The classes that a user subclasses to change an algorithm: `packtune.PPO` and its like.

A subclass is its configs' class of parameters. It declares further ones as any algorithm does, and
overrides a loss. engines/fused/algorithms/own_losses/ calls that, and builds its `batch`.
"""

from dataclasses import replace
from typing import Any

from packtune.hyperparameters.algorithms.dqn import DQNParams
from packtune.hyperparameters.algorithms.ppo import PPOParams
from packtune.hyperparameters.algorithms.sac import SACParams
from packtune.hyperparameters.algorithms.td3 import TD3Params
from packtune.hyperparameters.parameter import Params, Role


class Losses(Params):
    """The losses that a subclass may override. Each is written in torch, for one run.

    `batch` holds one minibatch, with the samples on the first axis. `self.NAME` is the run's
    current value of a parameter, and a tensor for a float that is declared a `number`.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # Only floats reach a loss run by run, so runs that differ in another value do not stack.
        for name, each in cls.declared.items():
            is_built_in = any(issubclass(cls, k) and name in k.declared for k in _BUILT_IN)
            if each.role == Role.NUMBER and not each.is_float and not is_built_in:
                cls.declared[name] = replace(each, role=Role.SHAPE)

    def extra_loss(self, batch: Any) -> Any:
        """A scalar that is added to `loss`. The history has it as `extra_loss`."""
        return 0.0

    def loss(self, batch: Any) -> Any:
        """The scalar that is minimised, apart from `extra_loss`. For SAC and TD3, the actor's."""
        return batch.usual_loss


class CriticLosses(Losses):
    """The further losses of an algorithm that trains its critics apart from its actor."""

    def extra_critic_loss(self, batch: Any) -> Any:
        """A scalar that is added to `critic_loss`. The history has it as `extra_critic_loss`."""
        return 0.0

    def critic_loss(self, batch: Any) -> Any:
        """The scalar that the two critics minimise, apart from `extra_critic_loss`."""
        return batch.usual_loss


_BUILT_IN = PPOParams, DQNParams, SACParams, TD3Params
LOSS_METHODS = "loss", "extra_loss", "critic_loss", "extra_critic_loss"


class PPO(Losses, PPOParams):
    """Subclass it to give PPO further parameters, an `extra_loss` or another `loss`."""


class DQN(Losses, DQNParams):
    """Subclass it to give DQN further parameters, an `extra_loss` or another `loss`."""


class SAC(CriticLosses, SACParams):
    """Subclass it to give SAC further parameters, or to change its actor's or critics' loss."""


class TD3(CriticLosses, TD3Params):
    """Subclass it to give TD3 further parameters, or to change its actor's or critics' loss."""


def own_losses(kind: type[Params]) -> tuple[str, ...]:
    """Which of `LOSS_METHODS` a class of parameters has written itself."""
    usual = {name: getattr(CriticLosses, name) for name in LOSS_METHODS}
    return tuple(name for name, each in usual.items() if getattr(kind, name, each) is not each)
