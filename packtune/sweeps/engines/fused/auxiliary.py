"""The auxiliary phase of phasic policy gradient (Cobbe et al. 2020)."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from packtune.search_spaces.batches import batch_rows, rollout_length
from packtune.search_spaces.env_facts import EnvFacts
from packtune.search_spaces.parameters import Params
from packtune.sweeps.engines.fused.augmenting import augment
from packtune.sweeps.engines.fused.descent import Descent
from packtune.sweeps.engines.fused.distributions import Distribution
from packtune.sweeps.engines.fused.lanes import Lane
from packtune.sweeps.engines.fused.loss import AUXILIARY_STATISTICS, auxiliary_loss
from packtune.sweeps.engines.fused.model import Model
from packtune.sweeps.engines.fused.numbers import Numbers
from packtune.sweeps.engines.fused.optimiser import Tensors
from packtune.sweeps.engines.fused.rollout import Rollout
from packtune.sweeps.engines.fused.tiling import Tiling
from packtune.sweeps.engines.fused.transfers import to_device, to_host
from packtune.sweeps.seeding import Stream


def buffer_slot(params: Params, iteration: int) -> int | None:
    """Where the batch of an iteration, counted from 0, is kept. A phase follows the last slot.

    Each cycle ignores `skips` batches and keeps `n_pi`. There are `num_retunes` cycles.
    """
    cycle, place = divmod(iteration, params["skips"] + params["n_pi"])
    is_over = params["num_retunes"] is not None and cycle >= params["num_retunes"]
    return None if is_over or place < params["skips"] else place - params["skips"]


class AuxiliaryPhase:
    """A lane's buffer lies on the host: for each batch, its observations [rows, features] and its
    targets [rows, 2], which are the value target and the weight."""

    def __init__(
        self,
        stack: Sequence[Params],
        model: Model,
        distribution: Distribution,
        env: EnvFacts,
        device: torch.device,
    ) -> None:
        self._params, self._model, self._distribution = stack[0], model, distribution
        self._env, self._device, self._rows = env, device, batch_rows(stack[0])
        loss = functools.partial(auxiliary_loss, distribution)
        self.descent = Descent(stack, model, loss, "aux_", device)

    def keep(self, lanes: Sequence[Lane], rollout: Rollout, value_targets: Tensor) -> list[int]:
        """Add a batch to the buffers that want it. -> the lanes whose buffers are now full."""
        keeping = [
            index
            for index, lane in enumerate(lanes)
            if lane.active and buffer_slot(self._params, lane.iterations) is not None
        ]
        if keeping:
            targets = torch.stack([value_targets, rollout.real.flatten(1).float()], dim=2)
            seen, wanted = to_host(rollout.observations[:, :-1].flatten(1, 2), targets)
        for index in keeping:
            lanes[index].buffer.append((seen[index].copy(), wanted[index].copy()))
        return [index for index in keeping if len(lanes[index].buffer) == self._params["n_pi"]]

    def train(
        self,
        lanes: Sequence[Lane],
        due: list[int],
        state: Tensors,
        tiling: Tiling,
        numbers: Numbers,
    ) -> dict[int, dict[str, float]]:
        """Empties the buffers of the lanes that are due. -> their means over the last epoch."""
        rows = {}
        for tile in tiling.tiles(due):
            members = [lanes[index] for index in tile.members]
            with tile.borrowed(state) as part:
                means = self._train_tile(members, part, Numbers(*map(tile.of, numbers))).tolist()
            for index, row in zip(tile.members, means, strict=False):
                rows[index] = dict(zip(AUXILIARY_STATISTICS, row, strict=True))
                lanes[index].buffer.clear()
        return rows

    def _train_tile(self, lanes: list[Lane], state: Tensors, numbers: Numbers) -> Tensor:
        params, size = self._params, len(state["weights"])
        piece = params["aux_minibatch_size"]

        def filled(arrays: list[np.ndarray]) -> Tensor:
            return to_device(np.stack(arrays + arrays[:1] * (size - len(arrays))), self._device)

        outputs = []
        with torch.no_grad():
            policy = self._model.policy(state["weights"].to(self.descent.dtype))
            for batch in zip(*(lane.buffer for lane in lanes), strict=True):
                pieces = filled([observations for observations, _ in batch]).split(piece, dim=1)
                outputs += [policy(each.contiguous()).float() for each in pieces]
        targets = filled([np.concatenate([each for _, each in lane.buffer]) for lane in lanes])
        table = torch.cat([self._distribution.canonical(torch.cat(outputs, dim=2)), targets.mT], 1)
        for _ in range(params["retune_epochs"]):
            statistics = []
            for picks in zip(*map(self._minibatches, lanes), strict=True):
                seen = filled([self._images(*each) for each in zip(lanes, picks, strict=True)])
                index = filled(list(picks))[:, None].expand(-1, table.shape[1], -1)
                step = self.descent.step(state, seen, table.gather(2, index), numbers, piece)
                statistics.append(step)
        return functools.reduce(torch.add, statistics) / len(statistics)

    def _minibatches(self, lane: Lane) -> list[np.ndarray]:
        """An epoch's rows of the buffer, for each step of the optimiser."""
        params, generator = self._params, lane.streams[Stream.SHUFFLE]
        rows: np.ndarray = np.arange(params["n_pi"] * self._rows)
        if params["aux_sampling"] == "rollouts":
            length = rollout_length(params)
            rows = rows.reshape(params["n_pi"], length, -1).swapaxes(1, 2).reshape(-1, length)
        order = generator.permutation(rows).ravel()
        size = params["aux_minibatch_size"] * params["aux_accumulation"]
        return np.split(order, range(size, len(order), size))

    def _images(self, lane: Lane, rows: np.ndarray) -> np.ndarray:
        batches, within = np.divmod(rows, self._rows)
        sample = lane.buffer[0][0]
        images = np.empty((len(rows), sample.shape[1]), sample.dtype)
        for batch, (observations, _) in enumerate(lane.buffer):
            here = batches == batch
            images[here] = observations[within[here]]
        if self._params["augment"]:
            augment(images, self._env, lane.streams[Stream.SHUFFLE])
        return images
