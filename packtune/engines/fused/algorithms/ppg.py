"""Phasic policy gradient (Cobbe et al. 2020): PPO's update, and now and then an auxiliary phase."""

import functools
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.algorithms.base import Rollout, Update
from packtune.engines.fused.algorithms.policy_gradient import capped_squared_error, weighted_means
from packtune.engines.fused.algorithms.ppo import PPO
from packtune.engines.fused.backends.base import StackSetup
from packtune.engines.fused.backends.optimiser import AdamGroup
from packtune.engines.fused.device.held import copy_all
from packtune.engines.fused.device.transfers import PhaseClock, to_device, to_host
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import Heads
from packtune.engines.fused.nets.distributions import ILLEGAL
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Arrays, Tensors
from packtune.engines.precision import allow_tf32
from packtune.engines.seeding import Stream
from packtune.envs.spaces.masks import MASK
from packtune.hyperparameters.algorithms.ppg import PPGParams
from packtune.hyperparameters.env_facts import EnvFacts

_AUXILIARY_STATISTICS = ("aux_loss", "aux_kl", "aux_vf_loss", "aux_true_vf_loss")
# As parts of an image's side: the padding that is cropped from, and a cut-out's least and most.
_PADDING, _CUT = 1 / 16, (1 / 8, 3 / 8)


def augment(observations: np.ndarray, env: EnvFacts, generator: np.random.Generator) -> None:
    """Augment flat uint8 images [B, size] for the auxiliary phase, in place.

    A third are padded and cropped, a third get a cut-out in a random colour, and a third stay.
    """
    images = observations.reshape(-1, *env.shape)
    images = images.transpose(0, 3, 1, 2) if env.channels_last else images
    channels, sides = images.shape[1], np.array(images.shape[2:])
    (height, width), pads = sides, np.ceil(sides * _PADDING).astype(int)
    least, most = (np.ceil(sides * part).astype(int) for part in _CUT)
    for image, kind in zip(images, generator.integers(3, size=len(images)), strict=True):
        if kind == 1:
            top, left = generator.integers(2 * pads + 1)
            padded = np.pad(image, [(0, 0), (pads[0], pads[0]), (pads[1], pads[1])])
            image[:] = padded[:, top : top + height, left : left + width]
        elif kind == 2:
            size = generator.integers(least, most + 1)
            top, left = generator.integers(sides - size + 1)
            colour = generator.integers(256, size=(channels, 1, 1))
            image[:, top : top + size[0], left : left + size[1]] = colour


class PPG(PPO[PPGParams]):
    """PPO that keeps `n_pi` batches on the host, and then distils their values into the policy net.

    `Member.buffer` holds each kept batch's observations [rows, features] and targets [rows, 2],
    which are the value target and the weight. Any action mask follows them.
    """

    losses: ClassVar = PPO.losses | {"auxiliary"}
    has_auxiliary_value = True
    changes_members = True

    def __init__(self, stack: Sequence[PPGParams], setup: StackSetup) -> None:
        super().__init__(stack, setup)
        self.auxiliary_descent = self.make_descent(
            self.auxiliary_loss, self.params.aux_precision, self.adam_groups("aux_"), "aux_"
        )

    def adam_groups(self, phase: str = "") -> list[AdamGroup]:
        """Each phase has an Adam of its own for the policy's net. Both share the value net's."""
        if self.params.optimizers == "single":
            return [AdamGroup()]
        own_rates = self.params.optimizers == "separate"
        of_value = self.net.value_weights().to(self.setup.device)
        return [
            AdamGroup(prefix, f"{prefix}lr" if own_rates else "lr", mask.float())
            for prefix, mask in [(phase, ~of_value), ("value_", of_value)]
        ]

    def initial_state(self, params: PPGParams, generator: np.random.Generator) -> Arrays:
        auxiliary = self.auxiliary_descent.optimiser.initial_state(self.net.size)
        return super().initial_state(params, generator) | auxiliary

    def auxiliary_loss(
        self, heads: Heads, table: Tensor, numbers: Numbers
    ) -> tuple[Tensor, Tensor]:
        """KL(old || new) + (V_aux - target)^2 / 2 + (V - target)^2 / 2

        `table` holds the old canonical outputs, the target and the weight.
        """
        assert heads.auxiliary_values is not None
        old, target, weight = table[:, :-2], table[:, -2], table[:, -1]
        kl = self.distribution.kl(self.canonical(heads.outputs, old), old)
        auxiliary = capped_squared_error(heads.auxiliary_values, target, numbers.vf_clip_param)
        true = capped_squared_error(heads.values, target, numbers.vf_clip_param)
        return weighted_means([kl + 0.5 * (auxiliary + true), kl, auxiliary, true], weight)

    def update(
        self,
        members: Sequence[Member],
        state: Tensors,
        rollout: Rollout,
        numbers: Numbers,
        clock: PhaseClock,
    ) -> Update:
        statistics, value_targets = self.learn_all(members, state, rollout, numbers)
        clock.ended("learn")
        full = self._keep_batch(members, rollout, value_targets)
        allow_tf32(self.params.aux_precision)
        auxiliary = self._auxiliary_phase(members, full, state, numbers)
        allow_tf32(self.params.precision)
        clock.ended("auxiliary")
        return self.with_loss_scale(state, statistics)._replace(occasional=auxiliary)

    def _keep_batch(
        self, members: Sequence[Member], rollout: Rollout, value_targets: Tensor
    ) -> list[int]:
        """Add the batch to the buffers that want it. Returns the rows whose buffers are full."""
        keeping = [
            row
            for row, member in enumerate(members)
            if member.active and self.params.keeps_batch(member.iterations)
        ]
        if keeping:
            targets = torch.stack([value_targets, rollout.real.flatten(1).float()], dim=2)
            if self.params.action_mask:
                targets = torch.cat([targets, rollout.info[MASK][:, :-1].flatten(1, 2)], dim=2)
            seen, wanted = to_host(rollout.observations[:, :-1].flatten(1, 2), targets)
        for row in keeping:
            members[row].buffer.append((seen[row].copy(), wanted[row].copy()))
        return [row for row in keeping if len(members[row].buffer) == self.params.n_pi]

    def _auxiliary_phase(
        self, members: Sequence[Member], rows: list[int], state: Tensors, numbers: Numbers
    ) -> dict[int, dict[str, float]]:
        """Train these rows on their buffers, and empty those. Returns the last epoch's means."""
        statistics = {}
        for tile in self.backend.tiling.tiles(rows):
            with tile.borrowed(state) as part:
                own = tree_map(tile.of, numbers)
                retune = self._retune_in_place if self.graphs.enabled else self._retune
                means = retune([members[row] for row in tile.rows], part, own).tolist()
            for row, values in zip(tile.rows, means, strict=False):
                statistics[row] = dict(zip(_AUXILIARY_STATISTICS, values, strict=True))
                members[row].buffer.clear()
        return statistics

    def _retune_in_place(self, members: list[Member], state: Tensors, numbers: Numbers) -> Tensor:
        """As `_retune`, on tensors that lie where its graphs read them. A tile's are new ones."""
        held, own = self.graphs.held(self).put("tile", (state, numbers))
        means = self._retune(members, held, own)
        copy_all(held, into=state)
        return means

    def _retune(self, members: list[Member], state: Tensors, numbers: Numbers) -> Tensor:
        """The auxiliary epochs of one tile of runs. Returns the last one's mean statistics."""
        descent, piece = self.auxiliary_descent, self.params.aux_minibatch_size
        padding = len(state["weights"]) - len(members)

        def stacked(arrays: list[np.ndarray]) -> Tensor:
            return to_device(np.stack(arrays + arrays[:1] * padding), self.setup.device)

        def step(seen: Tensor, columns: Tensor) -> Tensor:
            return descent.step(state, seen, columns, numbers, piece)

        outputs = []
        with torch.no_grad():
            policy = self.net.policy(state["weights"].to(descent.dtype))
            for batch in zip(*(member.buffer for member in members), strict=True):
                pieces = stacked([observations for observations, _ in batch]).split(piece, dim=1)
                outputs += [policy(each.contiguous()).float() for each in pieces]
        targets = stacked(
            [np.concatenate([each for _, each in member.buffer]) for member in members]
        )
        old = torch.cat(outputs, dim=2)
        if self.params.action_mask:
            old = torch.where(self.distribution.allowed(targets.mT[:, 2:] > 0), old, ILLEGAL)
        table = torch.cat([self.distribution.canonical(old), targets.mT[:, :2]], 1)
        for _ in range(self.params.retune_epochs):
            statistics = []
            for picks in zip(*map(self.auxiliary_minibatches, members), strict=True):
                seen = stacked(
                    [self._observations(*each) for each in zip(members, picks, strict=True)]
                )
                index = stacked(list(picks))[:, None].expand(-1, table.shape[1], -1)
                graph = self.graphs.of(step, state, "the auxiliary phase", seen.shape)
                statistics.append(graph(seen, table.gather(2, index)))
        return functools.reduce(torch.add, statistics) / len(statistics)

    def auxiliary_minibatches(self, member: Member) -> list[np.ndarray]:
        """One epoch's shuffled rows of the buffer, for each step of the optimiser."""
        params = self.params
        rows: np.ndarray = np.arange(params.n_pi * params.batch_rows)
        if params.aux_sampling == "rollouts":
            length = params.rollout_length
            rows = rows.reshape(params.n_pi, length, -1).swapaxes(1, 2).reshape(-1, length)
        order = member.streams[Stream.SHUFFLE].permutation(rows).ravel()
        size = params.aux_minibatch_size * params.aux_accumulation
        return np.split(order, range(size, len(order), size))

    def _observations(self, member: Member, rows: np.ndarray) -> np.ndarray:
        batches, within = np.divmod(rows, self.params.batch_rows)
        sample = member.buffer[0][0]
        picked = np.empty((len(rows), sample.shape[1]), sample.dtype)
        for batch, (observations, _) in enumerate(member.buffer):
            here = batches == batch
            picked[here] = observations[within[here]]
        if self.params.augment:
            augment(picked, self.setup.env, member.streams[Stream.SHUFFLE])
        return picked
