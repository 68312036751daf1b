"""The PPO update of a stack: a rollout in, new weights out. Nothing here waits for the device."""

import functools
import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.batches import batch_rows, minibatch_rows, piece_rows, updates_until
from packtune.search_spaces.parameters import Params
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.advantages import advantages, standardised
from packtune.sweeps.engines.fused.descent import Descent
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.loss import STATISTICS, Targets, adapted_kl_coeff, ppo_loss
from packtune.sweeps.engines.fused.model import Model
from packtune.sweeps.engines.fused.numbers import Numbers
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.rollout import Rollout
from packtune.sweeps.engines.fused.tiling import Tiling


class Learner:
    """`stack` holds the parameters of each run. This is also PPG's policy phase."""

    def __init__(
        self,
        stack: Sequence[Params],
        model: Model,
        distribution: Distribution,
        device: torch.device,
    ) -> None:
        self._params, self._model, self.distribution = stack[0], model, distribution
        params, loss = stack[0], functools.partial(ppo_loss, distribution)
        self.descent = Descent(stack, model, loss, "", device)
        self._rows, self._piece = batch_rows(params), piece_rows(params)
        epochs = params["num_epochs"]
        self.order_shape = updates_until(params, epochs), minibatch_rows(params)
        fresh_at = range(epochs + 1) if params["recompute_advantages"] else (0, epochs)
        self._stretches = list(itertools.pairwise(updates_until(params, e) for e in fresh_at))

    def initial_state(self, params: Params) -> dict[str, np.ndarray]:
        state = self.descent.optimiser.initial_state(self._model.size)
        state["kl_coeff"] = np.array([params["kl_coeff"] * params["use_kl_loss"]], np.float32)
        if params["normalize_rewards"]:
            state["reward_moments"] = normalisers.initial_moments(1)
            state["discounted_returns"] = np.zeros(params["num_envs_per_env_runner"], np.float32)
        return state

    def draw_order(self, generator: np.random.Generator, out: np.ndarray) -> None:
        """Fill [minibatches, size] with shuffled rows."""
        epochs = [
            generator.permutation(self._rows) for _ in range(math.ceil(out.size / self._rows))
        ]
        out[:] = np.concatenate(epochs)[: out.size].reshape(out.shape)

    def update(
        self, state: Tensors, tiling: Tiling, rollout: Rollout, order: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor]:
        """Train in place. `order` is [runs, *order_shape].

        -> (the last minibatch's STATISTICS [runs, 5], the last value targets [runs, rows]).
        """
        results = []
        for tile in tiling.tiles(range(len(order))):
            with tile.borrowed(state) as part:
                seen, own = Rollout(*map(tile.of, rollout)), Numbers(*map(tile.of, numbers))
                result = self._update_tile(part, seen, tile.of(order), own)
            results.append([each[: len(tile.members)] for each in result])
        statistics, value_targets = map(torch.cat, zip(*results, strict=True))
        return statistics, value_targets

    def _update_tile(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor]:
        rewards = self.rewards(state, rollout, numbers)
        observations = rollout.observations.flatten(1, 2)
        for first, last in self._stretches:
            targets = self.targets(state, rollout, rewards, numbers)
            table = torch.cat(targets, dim=1).mT.contiguous()
            statistics = self._descend(state, observations, table, order[:, first:last], numbers)
            rollout = rollout._replace(values=rollout.values[:, :0])  # They are out of date.
        kl = statistics[:, STATISTICS.index("kl"), None]
        state["kl_coeff"].copy_(adapted_kl_coeff(state["kl_coeff"], kl, numbers.kl_target))
        return statistics, targets.value[:, 0]

    def _descend(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        """A step for each minibatch of `order`. The other two are [runs, rows, columns]."""
        lanes = torch.arange(len(order), device=order.device)[:, None]

        def picked(source: Tensor, rows: Tensor) -> Tensor:
            flat = (rows + lanes * source.shape[1]).flatten()
            return source.flatten(0, 1).index_select(0, flat).unflatten(0, rows.shape)

        for rows in order.unbind(1):
            seen, columns = picked(observations, rows), picked(table, rows).mT.contiguous()
            statistics = self.descent.step(state, seen, columns, numbers, self._piece)
        return statistics

    def rewards(self, state: Tensors, rollout: Rollout, numbers: Numbers) -> Tensor:
        """What the runs learn from: signed, normalised, limited and scaled, in that order."""
        params, rewards = self._params, rollout.rewards.float()
        rewards = rewards.sign() if params["clip_rewards"] else rewards
        if params["normalize_rewards"]:
            rewards = normalisers.normalised_rewards(
                state["reward_moments"],
                state["discounted_returns"],
                rewards,
                rollout.done & params["reset_returns"],
                rollout.real,
                numbers.gamma,
            )
            limit = numbers.normalized_reward_limit[:, :, None]
            rewards = rewards.clamp(-limit, limit)
        return rewards * numbers.reward_scale[:, :, None]

    def _values(self, weights: Tensor, observations: Tensor) -> Tensor:
        pieces = observations.split(max(self._piece, 128), dim=1)
        return torch.cat([self._model.values(weights, piece) for piece in pieces], dim=1)

    @torch.no_grad()
    def targets(
        self, state: Tensors, rollout: Rollout, rewards: Tensor, numbers: Numbers
    ) -> Targets:
        weights, seen = state["weights"].to(self.descent.dtype), rollout.observations.flatten(1, 2)
        unknown = self._values(weights, seen[:, rollout.values.shape[1] :]).float()
        values = torch.cat([rollout.values, unknown], dim=1).view(rollout.observations.shape[:3])
        terminated, ended = rollout.terminated, rollout.terminated | rollout.done
        advantage = advantages(rewards, values, terminated, ended, numbers.gamma, numbers.lambda_)
        value_targets, advantage = (advantage + values[:, :-1]).flatten(1), advantage.flatten(1)
        weight = rollout.real.flatten(1).float()
        if self._params["normalize_advantages"]:
            advantage = standardised(advantage, weight)
        actions = self.distribution.encode(rollout.actions.flatten(2))
        old = self.distribution.canonical(rollout.outputs.flatten(2))
        columns = self.distribution.log_prob(old, actions), advantage, value_targets, weight
        return Targets(actions, old, *(column[:, None] for column in columns))
