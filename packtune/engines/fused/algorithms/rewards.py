"""Turns an env's rewards into those that an algorithm learns from."""

import numpy as np
from torch import Tensor

from packtune.engines.fused.algorithms.base import Rollout
from packtune.engines.fused.normalisers import initial_moments, normalised_rewards
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.reductions import IN_TORCH, Reductions
from packtune.engines.fused.state import Arrays, Tensors
from packtune.hyperparameters.groups.policy_gradient import PolicyGradientParams
from packtune.hyperparameters.groups.stackable import StackableParams


def initial_reward_state(params: PolicyGradientParams) -> Arrays:
    if not params.normalize_rewards:
        return {}
    returns = np.zeros(params.num_envs_per_env_runner, np.float32)
    return {"reward_moments": initial_moments(1), "discounted_returns": returns}


def signed_rewards(params: StackableParams, rollout: Rollout) -> Tensor:
    rewards = rollout.rewards.float()
    return rewards.sign() if params.clip_rewards else rewards


def scaled_rewards(rewards: Tensor, numbers: Numbers) -> Tensor:
    return rewards * numbers.reward_scale[:, :, None]


def shaped_rewards(
    params: PolicyGradientParams,
    state: Tensors,
    rollout: Rollout,
    numbers: Numbers,
    reductions: Reductions = IN_TORCH,
) -> Tensor:
    """The rollout's rewards: signed, normalised, limited and scaled, in that order."""
    rewards = signed_rewards(params, rollout)
    if params.normalize_rewards:
        rewards = normalised_rewards(
            state["reward_moments"],
            state["discounted_returns"],
            rewards,
            rollout.done & params.reset_returns,
            rollout.real,
            numbers.gamma,
            reductions,
        )
        limit = numbers.normalized_reward_limit[:, :, None]
        rewards = rewards.clamp(-limit, limit)
    return scaled_rewards(rewards, numbers)
