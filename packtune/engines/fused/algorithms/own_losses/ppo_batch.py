"""The fields of the `batch` that a user's loss gets in PPO."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from packtune.engines.fused.algorithms.own_losses.calling import USUAL, Fields
from packtune.engines.fused.algorithms.policy_gradient import PolicyGradient, Targets
from packtune.engines.fused.nets.base import Heads
from packtune.engines.fused.nets.distributions import ILLEGAL, Assessment


def real_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """For each sample [runs, samples], the last real one up to it, counted around the end.

    A step that only reset its env so becomes a repeat of a real one, and a plain mean needs no
    weights. Also returns 1 for each run that has any real sample, and else 0.
    """
    has_begun, rows = weight.cummax(dim=1)
    return torch.where(has_begun.bool(), rows, rows[:, -1:]), has_begun[:, -1]


class PpoBatch:
    """A minibatch of all runs. `rows` are those of `real_rows`."""

    def __init__(self, ppo: PolicyGradient[Any], heads: Heads, table: Tensor, rows: Tensor) -> None:
        self._ppo, self._env = ppo, ppo.setup.env
        self._heads, self._table, self._rows = heads, table, rows

    def fields(self, usual_loss: Callable[[], Tensor]) -> Fields:
        heads, picked, log_prob = self._heads, self._picked, self._ppo.distribution.log_prob
        options, axes = sum(self._env.choices), self._env.axes
        fields = {
            "observations": self._observations,
            "actions": self._actions,
            "logits": lambda: picked(heads.outputs),
            "values": lambda: picked(heads.values),
            "old_values": lambda: picked(self._targets.old_value[:, 0]),
            "old_log_probs": lambda: picked(self._targets.old_log_prob[:, 0]),
            "advantages": lambda: picked(self._targets.advantage[:, 0]),
            "returns": lambda: picked(self._targets.value[:, 0]),
            "log_probs": lambda: picked(log_prob(self._canonical, self._targets.actions)),
            "entropy": lambda: picked(self._assessed.entropy),
            "kl": lambda: picked(self._assessed.kl),
            USUAL: usual_loss,
        }
        if options:
            fields["probs"] = lambda: picked(self._canonical[:, :options]).exp()
            fields["old_probs"] = lambda: picked(self._targets.old[:, :options]).exp()
            fields["action_mask"] = lambda: picked(self._targets.old[:, :options]) > ILLEGAL / 2
        if axes:
            means, log_stds = slice(options, options + axes), slice(options + axes, None)
            fields["means"] = lambda: picked(self._canonical[:, means])
            fields["log_stds"] = lambda: picked(self._canonical[:, log_stds])
            fields["old_means"] = lambda: picked(self._targets.old[:, means])
            fields["old_log_stds"] = lambda: picked(self._targets.old[:, log_stds])
        return fields

    @cached_property
    def _targets(self) -> Targets:
        return Targets.of(self._table, self._ppo.distribution.outputs)

    @cached_property
    def _canonical(self) -> Tensor:
        return self._ppo.canonical(self._heads.outputs, self._targets.old)

    @cached_property
    def _assessed(self) -> Assessment:
        targets = self._targets
        return self._ppo.distribution.assess(self._canonical, targets.old, targets.actions)

    def _picked(self, source: Tensor) -> Tensor:
        """The `rows` of [runs, samples], or those of [runs, k, samples] as [runs, samples, k]."""
        if source.dim() == 2:
            return source.gather(1, self._rows)
        return source.mT.gather(1, self._rows[:, :, None].expand(-1, -1, source.shape[1]))

    def _observations(self) -> Tensor:
        """An LSTM's input holds its memory too, which is left out."""
        assert self._heads.observations is not None
        return self._picked(self._heads.observations.mT[:, : self._env.observation_size]).float()

    def _actions(self) -> Tensor:
        env = self._env
        *one_hot, axes = self._picked(self._targets.actions).split([*env.choices, env.axes], dim=2)
        choices = [each.argmax(dim=2, keepdim=True) for each in one_hot]
        if env.actions == "discrete":
            return choices[0][:, :, 0]
        return torch.cat([*choices, axes] if env.axes else choices, dim=2)
