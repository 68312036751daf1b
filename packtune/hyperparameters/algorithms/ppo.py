"""Proximal policy optimisation (Schulman et al. 2017), with RLlib's names and defaults."""

from collections.abc import Iterator
from typing import Literal

from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.actor_critic import (
    CLIP_PARAM_DOC,
    ActorCriticParams,
    KlPenaltyParams,
    LinearSchedule,
)
from packtune.hyperparameters.groups.agents import AgentParams
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.hyperparameters.groups.recurrent import RecurrentParams
from packtune.hyperparameters.parameter import Refusal, Schedule, equals, number, shape
from packtune.hyperparameters.values import Flag, Limit, NonNegative, Positive, UnitInterval


class ProximalParams(PolicyGradientParams, KlPenaltyParams, ActorCriticParams):
    """The parameters of PPO's loss, for PPO and the algorithms that build on it."""

    lambda_: UnitInterval = number(1.0, "The lambda of generalised advantage estimation.")
    clip_param: Positive = number(
        0.3, CLIP_PARAM_DOC, schedule=Schedule("clip_schedule", "final_clip_param")
    )
    clip_schedule: LinearSchedule = number("none", "Whether `clip_param` moves.")
    final_clip_param: NonNegative = number(
        0.0, "Where `clip_param` ends.", equals("clip_schedule", "linear")
    )
    vf_clip_param: Limit = number(
        10.0, "Caps the *squared* value error, as in RLlib; `null` for no cap."
    )
    vf_change_limit: Limit = number(
        None,
        "The clipped value loss: a value gains nothing by moving further than this in one batch.",
    )
    bootstrap_truncated: Flag = shape(
        True, "Whether an episode that a time limit cuts is valued as if it went on."
    )
    normalize_advantages: Flag = shape(True, "Standardise the advantages.")
    advantage_scope: Literal["batch", "minibatch"] = shape(
        "batch", "Over what they are standardised.", equals("normalize_advantages", True)
    )
    recompute_advantages: Flag = shape(False, "Estimate the advantages again before each epoch.")


class PPOParams(AgentParams, RecurrentParams, ProximalParams):
    algorithm = "PPO"

    def refusals(self, env: EnvFacts | None) -> Iterator[Refusal]:
        yield from super().refusals(env)
        if not self.rollout_fragment_length:
            return
        batch, envs = self.train_batch_size, self.num_envs_per_env_runner
        sample = max(self.num_env_runners, 1) * envs * self.rollout_fragment_length
        if min(batch % sample, -batch % sample) > 0.1 * batch or sample > 1.1 * batch:
            yield Refusal(
                ("rollout_fragment_length", "train_batch_size", "num_envs_per_env_runner"),
                f"runners x envs x rollout_fragment_length is {sample} steps, and no multiple of "
                f"that is within 10% of train_batch_size {batch}",
            )
