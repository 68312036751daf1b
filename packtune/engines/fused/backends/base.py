"""The contract of a back end, which is also the eager torch one that the others are held to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from packtune.engines.fused.backends.collector import Collector, CollectorInputs
from packtune.engines.fused.backends.descent import GradientDescent, Loss
from packtune.engines.fused.backends.optimiser import Optimiser
from packtune.engines.fused.backends.tiling import Tiling
from packtune.engines.fused.backends.updates import Step, TorchUpdates, Updates
from packtune.engines.fused.nets.base import HeadLayout, Net
from packtune.engines.fused.nets.lstm import StackedLstm
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.nets.module import ModuleNet
from packtune.engines.fused.reductions import IN_TORCH, Reductions
from packtune.envs.spaces.actions import Axes
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams

Function = TypeVar("Function", bound=Callable[..., Any])
# Finding values keeps no activations, so it can take at least this many samples at once.
_SMALLEST_VALUE_PASS = 128


@dataclass(frozen=True)
class Workload:
    """What a back end is asked to compute. `losses` are the algorithm's, by name.

    `on_gpu_path` is as in `ProcessDevice`.
    """

    params: StackableParams
    env: EnvFacts
    heads: HeadLayout
    losses: frozenset[str]
    runs: int
    folder: Path
    device: torch.device
    on_gpu_path: bool = False


class ActingInputs(NamedTuple):
    """What a policy reads in one rollout. `seen` and `mask` change in place, with each step."""

    weights: Tensor
    moments: Tensor | None
    seen: Tensor
    mask: Tensor | None
    noise: Tensor
    axes: Axes


class ActingBatch(NamedTuple):
    """`act(step)` fills that step of the tensors, which are as in `Rollout` and `Decision`."""

    act: Callable[[int], None]
    observations: Tensor
    outputs: Tensor
    actions: Tensor
    env_actions: Tensor


def torch_net(
    params: StackableParams, env: EnvFacts, heads: HeadLayout, folder: Path, device: torch.device
) -> Net:
    if params.model == "mlp":
        kind = StackedLstm if heads.cells else StackedMlp
        return kind(env.observation_size, params.fcnet_hiddens, params.fcnet_activation, heads)
    return ModuleNet(params, params.as_seen(env), heads, folder, device)


class Backend:
    """Computes a stack in plain torch. A faster back end overrides the parts that it replaces.

    tests/fused/test_backends.py holds each to this one. Its constructor or `verify` raises
    `NoCompiler` where the machine cannot build or run the back end.
    """

    name: ClassVar[str] = "eager"
    """As `runs.compiled` stores it."""
    starts_quickly: ClassVar[bool] = True
    """Whether it is cheap enough to start that a stack may be divided."""
    has_own_gradients: ClassVar[bool] = False
    """Whether its `descent` computes the workload's loss by hand, whatever function it is given."""
    compiler: str | None = None
    notes: Sequence[str] = ()
    reductions: Reductions = IN_TORCH

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        """Whether to use it. The answer never depends on a clock."""
        return True

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.net = self.make_net()
        self.tiling = (
            Tiling(workload.runs, fixed=True) if self.needs_one_size else self.free_tiling()
        )

    @property
    def needs_one_size(self) -> bool:
        """Whether a run's bits follow its stack's size, as a GPU's choice of kernels does."""
        return self.workload.on_gpu_path or self.workload.params.cuda_graphs is True

    def verify(self, loss: Loss) -> None:
        """Make sure that this machine computes the loss rightly, where that is in doubt."""

    def make_net(self) -> Net:
        work = self.workload
        return torch_net(work.params, work.env, work.heads, work.folder, work.device)

    def free_tiling(self) -> Tiling:
        return Tiling(self.net.runs_in_cache(self.workload.params.piece_rows))

    def compiled_for_acting(self, function: Function) -> Function:
        """One step of the policy, as this back end wants it run."""
        return function

    @property
    def acts_in_one_call(self) -> bool:
        return False

    def acting_batch(self, inputs: ActingInputs) -> ActingBatch:
        """Normalising, the forward pass, sampling and scaling as one call, if it has that."""
        raise NotImplementedError

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        """The values of a whole batch, [runs, samples], within the memory of a minibatch."""
        size = max(self.workload.params.piece_rows, _SMALLEST_VALUE_PASS)
        return torch.cat(
            [self.net.values(weights, piece) for piece in observations.split(size, 1)], dim=1
        )

    def descent(self, loss: Loss, optimiser: Optimiser, dtype: torch.dtype) -> GradientDescent:
        return GradientDescent(self.net, loss, optimiser, dtype, self.workload.params.piece_rows)

    def updates(self, step: Step, captures: bool, notes: list[str]) -> Updates:
        """What takes the updates of an off-policy algorithm, each of which is `step`."""
        return TorchUpdates(step, captures, notes)

    @property
    def has_collector(self) -> bool:
        return False

    def collector(self, inputs: CollectorInputs) -> Collector:
        raise NotImplementedError
