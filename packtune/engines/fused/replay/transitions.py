"""Turns an env's steps into the n-step transitions of a replay buffer."""

from typing import NamedTuple

import torch
from torch import Tensor

from packtune.engines.fused.algorithms.base import Rollout
from packtune.engines.fused.nets.distributions import legal
from packtune.engines.fused.replay.buffers import Transitions
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import FINAL


class SingleSteps(NamedTuple):
    """One-step transitions, as [runs, steps, envs, ...]. An n-step return stops at `ended`."""

    seen: Tensor
    next_seen: Tensor
    actions: Tensor
    next_masks: Tensor
    rewards: Tensor
    terminated: Tensor
    ended: Tensor
    real: Tensor

    @staticmethod
    def of(rollout: Rollout, rewards: Tensor, masked: bool) -> "SingleSteps":
        actions = rollout.actions.permute(0, 2, 3, 1).float()
        next_seen = rollout.observations[:, 1:]
        masks = rollout.info[MASK][:, 1:] if masked else rollout.real.new_empty(*rewards.shape, 0)
        if FINAL in rollout.info:
            # The env has reset already, and gives no mask for its final observation.
            done = rollout.done[..., None]
            next_seen = torch.where(done, rollout.info[FINAL][:, 1:], next_seen)
            masks = masks | done
        if masked:
            masks = legal(masks, 3)
        ends = rollout.terminated, rollout.terminated | rollout.done, rollout.real
        fields = rollout.observations[:, :-1], next_seen, actions, masks, rewards, *ends
        return SingleSteps(*fields)


def transitions(steps: SingleSteps, gamma: Tensor, n: int) -> tuple[Transitions, Tensor]:
    """Build the n-step transition of each step but the last n - 1, as [runs, steps x envs, ...].

    Also returns which of them are real, and not an env's reset.

    The reward is r[t] + gamma r[t+1] + ... over k = n steps, or fewer where the episode ends first.
    The discount is gamma^k, or 0 where it terminated: a truncated episode is bootstrapped.
    """
    count, gamma = steps.real.shape[1] - (n - 1), gamma[:, :, None]

    def shifted(by: int) -> SingleSteps:
        return SingleSteps(*(each[:, by : by + count] for each in steps)) if n > 1 else steps

    first = last = shifted(0)
    reward, discount = first.rewards, gamma
    for later in map(shifted, range(1, n)):
        ended = last.ended
        reward = torch.where(ended, reward, reward + discount * later.rewards)
        discount = torch.where(ended, discount, discount * gamma)
        last = SingleSteps(
            *(
                torch.where(ended if old.dim() == 3 else ended[..., None], old, new)
                for old, new in zip(last, later, strict=True)
            )
        )
    discount = torch.where(last.terminated, 0.0, discount)
    table = torch.cat(
        [first.actions, reward[..., None], discount[..., None], last.next_masks], dim=3
    )
    observations = torch.stack([first.seen, last.next_seen], dim=3)
    return Transitions(observations.flatten(1, 2), table.flatten(1, 2)), first.real.flatten(1)
