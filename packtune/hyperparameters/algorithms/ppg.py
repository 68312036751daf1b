"""Phasic policy gradient (Cobbe et al. 2020), with the defaults of a NeurIPS 2020 entry."""

import math
from collections.abc import Iterator
from typing import Literal, Self

from packtune.hyperparameters.algorithms.ppo import ProximalParams
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.footprint import HostBuffer
from packtune.hyperparameters.groups.stackable import needs_images
from packtune.hyperparameters.parameter import Refusal, equals, number, shape
from packtune.hyperparameters.values import (
    Count,
    Flag,
    OptionalCount,
    Positive,
    Precision,
    SmallCount,
    Whole,
)

_HAS_OWN_RATES = equals("optimizers", "separate")


class PPGParams(ProximalParams):
    algorithm = "PPG"
    memory_parameters = ("n_pi", *ProximalParams.memory_parameters)
    weight_copies = 14

    lr = 5e-4
    final_lr = 5e-5
    gamma = 0.996
    lambda_ = 0.95
    clip_param = 0.2
    vf_clip_param = None
    vf_loss_coeff = 0.5
    entropy_coeff = 0.01
    use_kl_loss = False
    vf_share_layers = True
    num_envs_per_env_runner = 112
    train_batch_size = 112 * 256
    max_minibatch_size = 1000
    num_epochs = 1

    updates_per_batch: Count = shape(8, "The optimiser's steps in one epoch of the policy phase.")
    skips: Whole = shape(2, "The batches that a cycle leaves out of its buffer, at its start.")
    n_pi: SmallCount = shape(16, "The batches that it then keeps for its auxiliary phase.")
    retune_epochs: SmallCount = shape(7, "An auxiliary phase's passes over the buffer.")
    num_retunes: OptionalCount = shape(15, "The auxiliary phases of a run; `null` for no limit.")
    aux_sampling: Literal["flat", "rollouts"] = shape(
        "flat", "Under `rollouts`, an auxiliary minibatch is whole rollouts of single envs."
    )
    aux_minibatch_size: Count = shape(1024, "The samples of one auxiliary pass through the nets.")
    aux_accumulation: SmallCount = shape(1, "The auxiliary passes in one step of the optimiser.")
    aux_precision: Precision = shape(
        "fp32", "As `precision`, for the auxiliary phase. Each phase has its own loss scale."
    )
    augment: Flag = shape(
        False,
        "In the auxiliary phase, pad and crop a third of the images, and give a third a coloured "
        "cut-out.",
    )
    optimizers: Literal["separate", "same_lr", "single"] = shape(
        "separate",
        "`separate`: an Adam each for the policy, the value head and the auxiliary phase. "
        "`same_lr`: those three, all at `lr`. `single`: one for all.",
    )
    value_lr: Positive = number(1e-3, "The value head's rate, with no schedule.", _HAS_OWN_RATES)
    aux_lr: Positive = number(5e-4, "The auxiliary phase's rate, likewise.", _HAS_OWN_RATES)

    def for_measuring(self) -> Self:
        return self.replace(skips=0, n_pi=1, num_retunes=None)

    @property
    def learner_precisions(self) -> dict[str, str]:
        return super().learner_precisions | {"aux_precision": self.aux_precision}

    @property
    def minibatch_rows(self) -> int:
        return math.ceil(self.batch_rows / self.updates_per_batch)

    @property
    def largest_pass(self) -> int:
        return max(self.piece_rows, self.aux_minibatch_size)

    @property
    def passes(self) -> float:
        """Each iteration bears its part of the auxiliary phase, which first labels the buffer."""
        auxiliary = (3 * self.retune_epochs + 1) * self.n_pi / (self.skips + self.n_pi)
        return super().passes + auxiliary * self.batch_rows * self._encoders

    def updates_in(self, epochs: int) -> int:
        return epochs * self.updates_per_batch

    def keeps_batch(self, iteration: int) -> bool:
        """Whether the batch of an iteration, counted from 0, goes into the buffer."""
        cycle, position = divmod(iteration, self.skips + self.n_pi)
        return position >= self.skips and (self.num_retunes is None or cycle < self.num_retunes)

    def host_buffer(self, env: EnvFacts) -> HostBuffer:
        """The auxiliary phase's buffer: observations, value targets and the policy's outputs."""
        row = self.observation_bytes(env) + 4 * (2 * env.action_size + 2)
        return HostBuffer(self.n_pi * self.batch_rows * row, "PPG's buffer of n_pi batches")

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if self.updates_per_batch > self.train_batch_size:
            yield Refusal(
                ("updates_per_batch", "train_batch_size"),
                f"updates_per_batch {self.updates_per_batch} is above train_batch_size "
                f"{self.train_batch_size}",
            )
        if self.aux_sampling == "rollouts" and self.aux_minibatch_size % self.rollout_length:
            yield Refusal(
                (
                    "aux_minibatch_size",
                    "aux_sampling",
                    "train_batch_size",
                    "num_envs_per_env_runner",
                ),
                f"aux_minibatch_size {self.aux_minibatch_size} is not a whole number of rollouts, "
                f"which have {self.rollout_length} steps",
            )
        if env and self.augment and not env.image:
            yield needs_images("augment", True, env)
        elif env and self.augment and not self.keeps_uint8(env):
            yield Refusal(
                ("augment", "model"),
                "augment needs uint8 images and a model other than mlp, and no "
                "normalize_observations",
            )
