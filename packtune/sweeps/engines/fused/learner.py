"""The PPO update of a stack: a rollout in, new weights out. Nothing here waits for the device."""

import math

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.parameters import Params
from packtune.sweeps.devices import DTYPES
from packtune.sweeps.engines.fused import normalisers
from packtune.sweeps.engines.fused.advantages import advantages, standardised
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.loss import STATISTICS, Targets, adapted_kl_coeff, ppo_loss
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.numbers import Numbers
from packtune.sweeps.engines.fused.optimiser import (
    Adam,
    adam_step,
    clip_by_norm,
    initial_adam,
    scaled_step,
)
from packtune.sweeps.engines.fused.rollout import Rollout, Tensors, rollout_length

# On a CPU the update takes as many runs at a time as keep one layer's activations within this.
TILE_BYTES = 2**20


class Learner:
    """`params` are those on which the stack agrees."""

    def __init__(self, params: Params, model: StackedMlp, distribution: Distribution) -> None:
        self._params, self._model, self.distribution = params, model, distribution
        self._dtype = DTYPES[params["precision"]]
        self._scaled = self._dtype == torch.float16
        self.computed_in: torch.dtype | None = None
        self._rows = rollout_length(params) * params["num_envs_per_env_runner"]
        self._minibatch = params["minibatch_size"] or self._rows
        self.order_shape = (
            math.ceil(params["num_epochs"] * self._rows / self._minibatch),
            self._minibatch,
        )

    def initial_state(self, params: Params) -> dict[str, np.ndarray]:
        state = initial_adam(self._model.size, self._scaled)
        state["kl_coeff"] = np.array([params["kl_coeff"] * params["use_kl_loss"]], np.float32)
        if params["normalize_rewards"]:
            state["reward_moments"] = normalisers.initial_moments(1)
            state["discounted_returns"] = np.zeros(params["num_envs_per_env_runner"], np.float32)
        return state

    def draw_order(self, generator: np.random.Generator, out: np.ndarray) -> None:
        """Fill [minibatches, size] with shuffled rows. As in RLlib, they run across epochs."""
        epochs = [
            generator.permutation(self._rows) for _ in range(math.ceil(out.size / self._rows))
        ]
        out[:] = np.concatenate(epochs)[: out.size].reshape(out.shape)

    def update(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers, clips: bool
    ) -> Tensor:
        """Train in place. `order` is [runs, *order_shape]; `clips`, whether any run has a
        `grad_clip`. -> the last minibatch's STATISTICS, [runs, 5]."""
        runs = len(order)
        per_run = 4 * self._model.towers * self._model.widest * self._minibatch
        tiles = math.ceil(runs / max(TILE_BYTES // per_run, 1)) if order.is_cpu else 1
        size, statistics = math.ceil(runs / tiles), []
        for start in range(0, runs, size):
            tile = slice(start, start + size)
            part = {name: tensor[tile] for name, tensor in state.items()}
            seen = Rollout(*(tensor[tile] for tensor in rollout))
            statistics.append(self._update_tile(part, seen, order[tile], numbers.of(tile), clips))
        return torch.cat(statistics)

    def _update_tile(
        self, state: Tensors, rollout: Rollout, order: Tensor, numbers: Numbers, clips: bool
    ) -> Tensor:
        weights, adam = state["weights"], Adam(*(state[name] for name in Adam._fields))
        targets = self.targets(state, rollout, numbers)
        widths = [column.shape[1] for column in targets]
        observations = rollout.observations[:, :-1].flatten(0, 2)
        table = torch.cat(targets, dim=1).mT.flatten(0, 1)
        first_rows = torch.arange(len(order), device=order.device)[:, None, None] * self._rows
        shape = len(order), self._minibatch
        for rows in (order + first_rows).transpose(0, 1).flatten(1):
            picked = table.index_select(0, rows).unflatten(0, shape).mT.contiguous()
            gradient, statistics = self.gradient(
                weights,
                observations.index_select(0, rows).unflatten(0, shape),
                Targets(*picked.split(widths, dim=1)),
                numbers,
                state["kl_coeff"],
                adam.scale,
            )
            if self._scaled:
                scaled_step(weights, gradient, adam, numbers.lr, numbers.grad_clip)
            else:
                gradient = clip_by_norm(gradient, numbers.grad_clip) if clips else gradient
                adam_step(weights, gradient, adam, numbers.lr)
        kl = statistics[:, STATISTICS.index("kl"), None]
        state["kl_coeff"].copy_(adapted_kl_coeff(state["kl_coeff"], kl, numbers.kl_target))
        return statistics

    @torch.no_grad()
    def targets(self, state: Tensors, rollout: Rollout, numbers: Numbers) -> Targets:
        rewards, done, real = rollout.rewards.float(), rollout.done, rollout.real
        if self._params["normalize_rewards"]:
            rewards = normalisers.normalised_rewards(
                state["reward_moments"],
                state["discounted_returns"],
                rewards,
                done,
                real,
                numbers.gamma,
            )
        weights, seen = state["weights"].to(self._dtype), rollout.observations.flatten(1, 2)
        pieces = seen.split(max(self._minibatch, 128), dim=1)
        values = torch.cat([self._model.values(weights, piece) for piece in pieces], dim=1)
        values = values.float().view(rollout.observations.shape[:3])
        advantage = advantages(
            rewards, values, rollout.terminated, done, numbers.gamma, numbers.lambda_
        )
        weight = real.flatten(1).float()
        actions = self.distribution.encode(rollout.actions.flatten(2))
        old = self.distribution.canonical(rollout.outputs.flatten(2))
        return Targets(
            actions,
            old,
            self.distribution.log_prob(old, actions)[:, None],
            standardised(advantage.flatten(1), weight)[:, None],
            (advantage + values[:, :-1]).flatten(1)[:, None],
            weight[:, None],
        )

    def gradient(
        self,
        weights: Tensor,
        observations: Tensor,
        targets: Targets,
        numbers: Numbers,
        kl_coeff: Tensor,
        scale: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """-> (gradient of scale x loss, STATISTICS). The nets alone compute in half precision."""
        leaf = weights.detach().requires_grad_()
        outputs, values = self._model.forward(leaf.to(self._dtype), observations)
        self.computed_in = outputs.dtype
        loss, statistics = ppo_loss(
            self.distribution, outputs.float(), values.float(), targets, numbers, kl_coeff
        )
        return torch.autograd.grad(loss, leaf, scale[:, 0])[0], statistics
