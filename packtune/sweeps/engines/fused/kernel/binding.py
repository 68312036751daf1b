"""The model and the learner that hand their float32 work to the kernel."""

import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from packtune.sweeps.compilers import Compiler
from packtune.sweeps.engines.fused.kernel.building import load_kernel
from packtune.sweeps.engines.fused.learner import Learner
from packtune.sweeps.engines.fused.loss import STATISTICS
from packtune.sweeps.engines.fused.mlp import StackedMlp
from packtune.sweeps.engines.fused.model import Layout
from packtune.sweeps.engines.fused.numbers import Numbers
from packtune.sweeps.engines.fused.optimiser import Adam, Tensors

# These two repeat layers.h and ppo.c.
_MAX_LAYERS = 65
_NUMBERS = (
    "lr adam_epsilon weight_decay grad_clip clip_param vf_clip_param vf_loss_coeff entropy_coeff"
)


def _at(tensor: Tensor, dtype: torch.dtype = torch.float32) -> int:
    assert tensor.is_contiguous()
    assert tensor.dtype == dtype
    return tensor.data_ptr()


def _struct(*fields: int) -> ctypes.Array[ctypes.c_int64]:
    """Every field, pointer or count, takes 64 bits."""
    return (ctypes.c_int64 * len(fields))(*fields)


class KernelMlp(StackedMlp):
    def __init__(
        self,
        features: int,
        hiddens: Sequence[int],
        activation: str,
        layout: Layout,
        gaussian: bool,
        compiler: Compiler,
    ) -> None:
        super().__init__(features, hiddens, activation, layout)
        self.kernel = kernel = load_kernel(activation, compiler)
        kernel.evaluate.argtypes = [ctypes.c_void_p] * 10
        kernel.descend.argtypes = [ctypes.c_void_p] * 11
        kernel.scratch_bytes.restype = ctypes.c_int64
        layers, free = self.split(torch.empty(1, self.size), 0)
        spare = [0] * (_MAX_LAYERS - len(layers))
        self.net = _struct(
            *(len(layers), self.towers, self.outputs, self.free_outputs, gaussian),
            *(self.size // self.towers, int(free.storage_offset())),
            *[features, *(weight.shape[1] for weight, _ in layers), *spare],
            *[*(int(weight.storage_offset()) for weight, _ in layers), *spare],
            *[*(int(bias.storage_offset()) for _, bias in layers), *spare],
        )
        self.scratch = torch.zeros(kernel.scratch_bytes(self.net) // 4)

    def _heads(self, weights: Tensor, seen: Tensor, tower: int, first: int, last: int) -> Tensor:
        runs, samples, _ = seen.shape
        seen, out = seen.contiguous(), seen.new_empty(runs, last - first, samples)
        where = _at(self.scratch), _at(weights), runs, tower, first, last
        self.kernel.evaluate(self.net, *where, _at(seen), samples, _at(out))
        return out

    def policy(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        if weights.dtype != torch.float32:
            return super().policy(weights)
        free = self.split(weights, 0)[1]
        return lambda seen: self._policy_outputs(
            self._heads(weights, seen, 0, 0, self.outputs), free
        )

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        head = self.outputs if self.shared else 0
        return self._heads(weights, observations, self.towers - 1, head, head + 1)[:, 0]


class KernelLearner(Learner):
    """The kernel takes any number of samples in blocks, so nothing is cut into pieces for it."""

    _model: KernelMlp

    def _values(self, weights: Tensor, observations: Tensor) -> Tensor:
        return self._model.values(weights, observations)

    def _descend(
        self, state: Tensors, observations: Tensor, table: Tensor, order: Tensor, numbers: Numbers
    ) -> Tensor:
        model, (runs, minibatches, size) = self._model, order.shape
        own = torch.cat(
            [*(getattr(numbers, name) for name in _NUMBERS.split()), state["kl_coeff"]], 1
        )
        gradient, statistics = torch.empty(model.size), torch.empty(runs, len(STATISTICS))
        self.descent.computed_in = torch.float32
        for run in range(runs):
            model.kernel.descend(
                *(model.net, _at(model.scratch), _at(state["weights"][run])),
                _struct(_at(observations[run]), _at(table[run]), table.shape[2]),
                *(_at(order[run], torch.int32), size, _at(own[run])),
                *(_at(gradient), _at(statistics[run]), minibatches),
                _struct(*(_at(state[name][run]) for name in Adam._fields)),
            )
        return statistics
