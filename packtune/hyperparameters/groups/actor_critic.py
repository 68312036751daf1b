"""Groups of parameters that the on-policy algorithms share."""

from collections.abc import Iterator
from typing import Literal

from packtune.hyperparameters.base import AlgorithmParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.learning_rate import LearningRateParams
from packtune.hyperparameters.parameter import Refusal, Schedule, equals, number, shape
from packtune.hyperparameters.values import Flag, NonNegative, OptionalCount, Positive, SmallCount

LinearSchedule = Literal["none", "linear"]
CLIP_PARAM_DOC = "How far the probability ratio may leave 1 before its gain is clipped."
_USES_KL = equals("use_kl_loss", True)


class PolicyNetParams(AlgorithmParams):
    """Parameters of algorithms with a stochastic policy and a value net."""

    vf_share_layers: Flag = shape(False, "Whether the policy and the value share one encoder.")
    free_log_std: Flag = shape(
        False, "For Box actions: learn the log deviation as a constant, not from the observation."
    )

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if env and self.free_log_std and not env.axes:
            yield Refusal(
                ("free_log_std",), "free_log_std needs an env with Box actions", is_harmless=True
            )


class ActorCriticParams(PolicyNetParams, LearningRateParams):
    """Parameters of a loss that adds a value term and an entropy bonus to the policy's."""

    num_epochs: SmallCount = shape(30, "Passes over each batch.")
    vf_loss_coeff: NonNegative = number(1.0, "The weight of the value loss.")
    entropy_coeff: NonNegative = number(
        0.0,
        "The weight of the entropy bonus.",
        schedule=Schedule("entropy_schedule", "final_entropy_coeff"),
    )
    entropy_schedule: LinearSchedule = number("none", "Whether `entropy_coeff` moves.")
    final_entropy_coeff: NonNegative = number(
        0.0, "Where `entropy_coeff` ends.", equals("entropy_schedule", "linear")
    )


class KlPenaltyParams(AlgorithmParams):
    """Parameters of an adaptive KL penalty on moving away from the policy that sampled."""

    use_kl_loss: Flag = shape(True, "Whether the loss has an adaptive KL penalty.")
    kl_coeff: NonNegative = number(0.2, "The penalty's first weight.", _USES_KL)
    kl_target: Positive = number(0.01, "The KL divergence that the weight adapts to.", _USES_KL)


class MinibatchParams(AlgorithmParams):
    """Parameters of algorithms that cut a batch into minibatches of a given size."""

    minibatch_size: OptionalCount = shape(
        128, "The samples of one step of the optimiser; `null` for the whole batch."
    )

    @property
    def minibatch_rows(self) -> int:
        return self.minibatch_size or self.batch_rows

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.minibatch_size and self.minibatch_size > self.train_batch_size:
            yield Refusal(
                ("minibatch_size", "train_batch_size"),
                f"minibatch_size {self.minibatch_size} is above train_batch_size "
                f"{self.train_batch_size}",
            )
