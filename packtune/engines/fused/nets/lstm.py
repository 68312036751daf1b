"""RLlib's recurrent net for a stack of runs: an MLP, an LSTM and a linear head in each tower.

The net reads *rows*. Each holds an observation, a flag that says whether the memory is kept or
cleared before it, and the memory that went with it while acting. So any row can be evaluated alone,
and any run of rows as a sequence from the first one's memory.

A run's bits must not depend on its stack; see mlp.py. Here samples come before units, so widths are
padded to a cache line and samples to a multiple of four, which makes each run whole vectors.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from packtune.engines.fused.nets.base import HeadLayout, Heads
from packtune.engines.fused.nets.mlp import (
    ACTIVATIONS,
    LINE,
    VECTOR,
    affine,
    normalised,
    product,
    round_up,
    without_last,
)

_SAMPLES = VECTOR // LINE
_CACHE_BYTES = 2**22
# As in torch: input, forget, cell and output.
_GATES = 4


def _padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    missing = size - tensor.shape[axis]
    return functional.pad(tensor, (0, 0) * (-axis - 1) + (0, missing)) if missing else tensor


def _cell(
    inputs: Tensor, recurrent: Tensor, hidden: Tensor, cell: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One LSTM step. `inputs` [nets, samples, 4 units] hold the bias and the input's product.

    Returns the activated gates, tanh of the new cell, the new hidden state and the new cell.
    """
    gates = affine(hidden, inputs, recurrent)
    write, forget, candidate, read = gates.chunk(_GATES, dim=2)
    # tanh(x) = 2 sigmoid(2x) - 1, so that one call on a whole tensor activates all four.
    candidate.mul_(2)
    gates.sigmoid_()
    candidate.mul_(2).sub_(1)
    cell = (forget * cell).add_(write * candidate)
    squashed = ACTIVATIONS["tanh"](cell.clone())
    return gates, squashed, read * squashed, cell


class _Sequences(torch.autograd.Function):
    """Runs the LSTM over [nets, steps, sequences, ...], and returns each step's hidden state.

    Autograd would add a gradient of the whole recurrent matrix at each step. This makes one.
    """

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, recurrent: Tensor, keeps: Tensor, hidden: Tensor, cell: Tensor
    ) -> Tensor:
        steps, outputs = [], []
        for given, keep in zip(inputs.unbind(1), keeps.unbind(1), strict=True):
            before = hidden * keep, cell * keep
            gates, squashed, hidden, cell = _cell(given, recurrent, *before)
            steps.append((*before, gates, squashed))
            outputs.append(hidden)
        ctx.save_for_backward(
            recurrent, keeps, *(torch.stack(c, 1) for c in zip(*steps, strict=True))
        )
        return torch.stack(outputs, dim=1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        recurrent, keeps, hiddens, cells, gates, squashed = ctx.saved_tensors
        write, forget, candidate, read = gates.chunk(_GATES, dim=3)
        # What does not depend on later steps is found for all steps at once.
        slopes = (1 - gates).mul_(gates)
        of_write, of_forget, of_candidate, of_read = slopes.chunk(_GATES, dim=3)
        of_write.mul_(candidate), of_forget.mul_(cells), of_read.mul_(squashed)
        of_candidate.copy_((1 - candidate * candidate).mul_(write))
        into_cell, through_cell = (1 - squashed * squashed).mul_(read), forget * keeps
        by_gate, transposed = slopes.unflatten(3, (_GATES, -1)), recurrent.mT
        to_hidden = to_cell = torch.zeros_like(gradient[:, 0])
        for step in reversed(range(gates.shape[1])):
            to_hidden = to_hidden + gradient[:, step]
            to_cell = to_cell + to_hidden * into_cell[:, step]
            by_gate[:, step, :, :-1].mul_(to_cell.unsqueeze(2))
            of_read[:, step].mul_(to_hidden)
            if step:
                to_hidden = product(slopes[:, step], transposed).mul_(keeps[:, step])
                to_cell = to_cell * through_cell[:, step]
        return slopes, product(hiddens.flatten(1, 2).mT, slopes.flatten(1, 2)), None, None, None


class StackedLstm:
    """The `Net` of `use_lstm`. `forward` reads its rows as sequences, other methods singly.

    Towers and heads are as in `StackedMlp`. A matrix is [inputs, units]. A run's memory holds, for
    each tower, the hidden state and then the cell.
    """

    def __init__(
        self,
        features: int,
        hiddens: Sequence[int],
        activation: str,
        layout: HeadLayout,
        layer_norm: bool = False,
    ) -> None:
        self._layout, self._features, self._activate = layout, features, ACTIVATIONS[activation]
        self._towers, self._cells = 1 if layout.shared else 2, round_up(layout.cells, LINE)
        self.memory_size = self._towers * 2 * self._cells
        cells, heads = layout.cells, layout.outputs + (1 if layout.shared else 0)
        # Each piece as (inputs, gates, units), without padding. A bias has no inputs.
        self._used: dict[str, tuple[int, int, int]] = {}
        for index, (into, out) in enumerate(itertools.pairwise([features, *hiddens])):
            self._used |= {f"{index}.weight": (into, 1, out), f"{index}.bias": (0, 1, out)}
            if layer_norm:
                self._used |= {f"{index}.gain": (0, 1, out), f"{index}.shift": (0, 1, out)}
        self._used |= {
            "lstm.weight_ih": (hiddens[-1], _GATES, cells),
            "lstm.weight_hh": (cells, _GATES, cells),
            "lstm.bias": (0, _GATES, cells),
            "head.weight": (cells, 1, heads),
            "head.bias": (0, 1, heads),
            "log_std": (0, 1, layout.free_outputs),
        }
        self._hiddens, self._layer_norm = hiddens, layer_norm
        self._shapes = {
            name: (round_up(into, LINE) or 1, gates * round_up(units, LINE))
            for name, (into, gates, units) in self._used.items()
        }
        sizes = map(math.prod, self._shapes.values())
        self._pieces = [part for size in sizes for part in (size, -size % VECTOR)]
        self._tower_size = sum(self._pieces)
        self.size = self._towers * self._tower_size

    def _split(self, weights: Tensor) -> dict[str, Tensor]:
        """Views [runs x towers, inputs, units] of the flat weights."""
        pieces = weights.view(-1, self._tower_size).split(self._pieces, dim=1)[::2]
        named = zip(self._shapes.items(), pieces, strict=True)
        return {name: piece.unflatten(1, shape) for (name, shape), piece in named}

    def _unpadded(self, weights: Tensor) -> dict[str, Tensor]:
        """Views [runs x towers, inputs, gates, units] without the padding, which stays 0."""
        pieces = self._split(weights)
        return {
            name: pieces[name].unflatten(2, (gates, round_up(units, LINE)))[
                :, : into or 1, :, :units
            ]
            for name, (into, gates, units) in self._used.items()
        }

    def initial(self, generator: np.random.Generator) -> np.ndarray:
        """Draw weights uniformly as torch's layers do."""
        weights = torch.zeros(1, self.size)
        for name, piece in self._unpadded(weights).items():
            if name.endswith("gain"):
                piece.fill_(1)
            elif not name.endswith(("log_std", "shift")):
                sized_by = "lstm.weight_hh" if "lstm" in name else name.replace("bias", "weight")
                bound = 1 / math.sqrt(self._used[sized_by][0])
                piece.copy_(torch.from_numpy(generator.uniform(-bound, bound, piece.shape)))
        return weights[0].numpy()

    def _inputs(self, pieces: dict[str, Tensor], observations: Tensor) -> Tensor:
        """Observations [runs, samples, features] -> [runs x towers, samples, 4 units]."""
        of_policy = without_last(observations, self._layout.value_features)
        hidden = torch.stack([of_policy, observations][: self._towers], dim=1).flatten(0, 1)
        hidden = _padded(hidden, -1, round_up(self._features, LINE))
        for index, units in enumerate(self._hiddens):
            hidden = affine(hidden, pieces[f"{index}.bias"], pieces[f"{index}.weight"])
            if self._layer_norm:
                gain, shift = pieces[f"{index}.gain"], pieces[f"{index}.shift"]
                hidden = normalised(hidden, units) * gain + shift
            hidden = self._activate(hidden)
        return affine(hidden, pieces["lstm.bias"], pieces["lstm.weight_ih"])

    def _states(self, memory: Tensor) -> tuple[Tensor, ...]:
        """From [runs, samples, memory_size] to hidden states and cells, a tower at a time."""
        states = memory.unflatten(2, (self._towers, 2, self._cells)).permute(3, 0, 2, 1, 4)
        return states.contiguous().flatten(1, 2).unbind(0)

    def _heads(self, pieces: dict[str, Tensor], hidden: Tensor) -> Tensor:
        """Apply the last layer to hidden states. Returns [runs, towers, samples, heads]."""
        heads = affine(hidden, pieces["head.bias"], pieces["head.weight"])
        return heads.unflatten(0, (-1, self._towers))

    def _as_heads(self, pieces: dict[str, Tensor], heads: Tensor) -> Heads:
        outputs, free = self._layout.outputs, self._layout.free_outputs
        values = heads[:, 0, :, outputs] if self._layout.shared else heads[:, 1, :, 0]
        log_std = pieces["log_std"][:: self._towers, :, :free].expand(-1, heads.shape[2], -1)
        policy = torch.cat([heads[:, 0, :, :outputs].mT, log_std.mT], dim=1)
        return Heads(policy, values.contiguous())

    def _columns(self, rows: Tensor) -> list[Tensor]:
        return list(rows.split([self._features, 1, self.memory_size], dim=-1))

    def stepper(self, weights: Tensor) -> Callable[[Tensor], tuple[Heads, Tensor]]:
        """Returns a function from rows to their heads, and to the memory that follows each."""
        pieces = self._split(weights)

        def step(rows: Tensor) -> tuple[Heads, Tensor]:
            samples = rows.shape[1]
            rows = _padded(rows.to(weights.dtype), -2, round_up(samples, _SAMPLES))
            seen, keeps, memory = self._columns(rows)
            inputs, states = self._inputs(pieces, seen), self._states(memory * keeps)
            *_, hidden, cell = _cell(inputs, pieces["lstm.weight_hh"], *states)
            after = torch.cat([hidden, cell], dim=2).unflatten(0, (-1, self._towers))
            heads = self._heads(pieces, hidden)[:, :, :samples]
            return self._as_heads(pieces, heads), after[:, :, :samples].transpose(1, 2).flatten(2)

        return step

    def forward(self, weights: Tensor, observations: Tensor) -> Heads:
        pieces, length = self._split(weights), self._layout.sequence_length
        sequences = observations.shape[1] // length
        padded = round_up(sequences, _SAMPLES)
        by_step = observations.unflatten(1, (sequences, length)).transpose(1, 2)
        seen, keeps, memory = self._columns(by_step)
        seen, keeps, memory = (
            _padded(each.to(weights.dtype), -2, padded) for each in (seen, keeps, memory[:, 0])
        )
        inputs = self._inputs(pieces, seen.flatten(1, 2)).unflatten(1, (length, padded))
        keeps = keeps.repeat_interleave(self._towers, dim=0, output_size=len(inputs))
        hidden = _Sequences.apply(inputs, pieces["lstm.weight_hh"], keeps, *self._states(memory))
        heads = self._heads(pieces, hidden.flatten(1, 2)).unflatten(2, (length, padded))
        return self._as_heads(pieces, heads[:, :, :, :sequences].transpose(2, 3).flatten(2, 3))

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """As in `Net`, but the policy's outputs are followed by the LSTM's next state."""
        step = self.stepper(weights)

        def outputs(rows: Tensor) -> Tensor:
            heads, memory = step(rows)
            return torch.cat([heads.outputs, memory.mT], dim=1)

        return outputs

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        return self.stepper(weights)(observations)[0].values

    def value_weights(self) -> Tensor:
        weights = torch.zeros(1, self.size)
        if self._layout.shared:
            for name in ("head.weight", "head.bias"):
                self._unpadded(weights)[name][..., -1] = 1
        else:
            weights[:, self._tower_size :] = 1
        return weights[0] > 0

    def log_std_biases(self, weights: Tensor, axes: int) -> Tensor:
        pieces = self._policy_pieces(weights)
        return pieces["log_std" if self._layout.free_outputs else "head.bias"][0, 0, -axes:]

    def _policy_pieces(self, weights: Tensor) -> dict[str, Tensor]:
        pieces = {name: each[0] for name, each in self._unpadded(weights).items() if each.numel()}
        pieces["0.weight"] = pieces["0.weight"][: self._features - self._layout.value_features]
        return pieces | {
            n: pieces[n][..., : self._layout.outputs] for n in ("head.weight", "head.bias")
        }

    def named_policy(self, weights: Tensor) -> dict[str, Tensor]:
        """The policy in the shapes of torch's Linear and LSTM layers, but with one LSTM bias."""
        return {
            name: each.flatten(1).T if "weight" in name else each.flatten()
            for name, each in self._policy_pieces(weights).items()
        }

    def set_named_policy(self, weights: Tensor, named: dict[str, Tensor]) -> None:
        for name, piece in self._policy_pieces(weights).items():
            piece.copy_((named[name].T if "weight" in name else named[name]).reshape(piece.shape))

    def runs_in_cache(self, samples: int) -> int:
        floats = self._towers * samples * _GATES * self._cells + self.size
        return max(_CACHE_BYTES // (4 * floats), 1)
