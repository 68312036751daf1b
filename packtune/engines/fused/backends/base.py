"""The contract of a back end, which computes a stack's nets and updates, and the eager one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import gymnasium as gym
import torch
from torch import Tensor

from packtune.engines.fused.backends.descent import GradientDescent, Loss, with_term
from packtune.engines.fused.backends.optimiser import Optimiser
from packtune.engines.fused.backends.tiling import Tiling
from packtune.engines.fused.backends.updates import Step, Updates
from packtune.engines.fused.device.capture import Graphs
from packtune.engines.fused.device.running_sums import RecordedReductions
from packtune.engines.fused.draws import CountedDraws, Draws
from packtune.engines.fused.nets.base import TWIN_HEADS, HeadLayout, Net
from packtune.engines.fused.nets.lstm import StackedLstm
from packtune.engines.fused.nets.mlp import StackedMlp
from packtune.engines.fused.nets.module import ModuleCritics, ModuleNet
from packtune.engines.fused.reductions import IN_TORCH, Reductions
from packtune.envs.spaces.facts import Spaces
from packtune.envs.stepping.stalls import StallWatch
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams

Function = TypeVar("Function", bound=Callable[..., Any])
# Finding values keeps no activations, so it can take at least this many samples at once.
_SMALLEST_VALUE_PASS = 128


class Unsuited(Exception):
    """A back end has looked into a user's model, and cannot compute it."""


@dataclass(frozen=True)
class StackSetup:
    """The env and the device for which an algorithm is built. `folder` holds a user's model.

    `on_gpu_path` is as in `ProcessDevice`. With `has_schedules`, as under PBT, a run's numbers may
    later take any value. `notes` gathers remarks for the report, such as a fall back to torch.
    """

    env: EnvFacts
    action_space: gym.Space[Any]
    folder: Path
    device: torch.device
    on_gpu_path: bool = False
    has_schedules: bool = False
    notes: list[str] = field(default_factory=list)
    objects: Mapping[str, Any] = field(default_factory=dict)
    """The classes that the spec was given from Python, by their references."""
    agent_spaces: Sequence[Spaces] = ()
    """The spaces of each of the env's `agents`."""
    watch: StallWatch | None = None
    """Times any call that the algorithm itself makes into an env's code."""

    @property
    def for_modules(self) -> tuple[Path, torch.device, list[str], Mapping[str, Any]]:
        return self.folder, self.device, self.notes, self.objects

    @property
    def draws(self) -> Draws:
        return CountedDraws(self.device) if self.on_gpu_path else Draws(self.device)


@dataclass(frozen=True)
class Workload:
    """What a back end is asked to compute: a net with these `heads`, for this many `runs`.

    `losses` are as in `FusedAlgorithm`. `extra_loss` is a user's term, which `descent` adds to its
    loss: its one statistic comes last. `is_users` says that the user has written some of the loss.
    """

    params: StackableParams
    setup: StackSetup
    heads: HeadLayout
    losses: frozenset[str]
    runs: int
    extra_loss: Loss | None = None
    is_users: bool = False


class Backend:
    """Computes a stack in plain torch. A faster back end overrides the parts that it replaces.

    tests/fused/test_backends.py holds each to this one. Its constructor or `verify` raises
    `NoCompiler` where the machine cannot build or run the back end, or else `Unsuited`.
    """

    name: ClassVar[str] = "eager"
    """Its name in the column `compiled` of `runs`."""
    starts_quickly: ClassVar[bool] = True
    """Whether it starts fast enough that moving runs to another trial can pay."""
    compiler: str | None = None
    reductions: Reductions = IN_TORCH
    _graphs = Graphs(False, [])

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        """Whether to use it. This decides a run's bits, so it must not rest on a timing."""
        return True

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.net = self.make_net()
        self.tiling = (
            Tiling(workload.runs, fixed=True) if self.needs_one_size else self.free_tiling()
        )

    @property
    def needs_one_size(self) -> bool:
        """Whether the stack must be padded to a fixed size, as a GPU picks kernels by size."""
        return self.workload.setup.on_gpu_path or self.workload.params.cuda_graphs is True

    def verify(self, loss: Loss) -> None:
        """Called before first use. Raise NoCompiler if this machine computes `loss` wrongly."""

    def record_in(self, graphs: Graphs) -> None:
        """Called after `verify`. Its loops over a batch then replay a graph for each piece."""
        self._graphs = graphs
        if graphs.enabled and self.reductions is IN_TORCH:
            self.reductions = RecordedReductions(graphs)

    def make_net(self) -> Net:
        params, setup, heads = self.workload.params, self.workload.setup, self.workload.heads
        if params.model != "mlp" or (params.critic and not heads.shared):
            return ModuleNet(params, params.as_seen(setup.env), heads, *setup.for_modules)
        kind, features = StackedLstm if heads.cells else StackedMlp, setup.env.observation_size
        return kind(
            features, params.fcnet_hiddens, params.fcnet_activation, heads, params.layer_norm
        )

    @cached_property
    def critics(self) -> Net:
        """The two Q nets of SAC and TD3, which read an observation and then an action."""
        params, setup = self.workload.params, self.workload.setup
        if not params.is_all_mlp:
            return ModuleCritics(params, setup.env, *setup.for_modules)
        features = setup.env.observation_size + setup.env.axes
        return StackedMlp(
            features, params.fcnet_hiddens, params.fcnet_activation, TWIN_HEADS, params.layer_norm
        )

    def free_tiling(self) -> Tiling:
        """How many runs to train at a time, where the stack need not keep one size."""
        return Tiling(self.net.runs_in_cache(self.workload.params.piece_rows))

    def compiled_for_acting(self, function: Function) -> Function:
        """Wrap the function for one step of the policy, if this back end compiles it."""
        return function

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        """The values of a whole batch, [runs, samples], within the memory of a minibatch."""
        size = max(self.workload.params.piece_rows, _SMALLEST_VALUE_PASS)
        graphs, found = self._graphs, []
        if graphs.records:
            weights = graphs.held(self).put((weights.shape, weights.dtype), weights)
        of_piece = partial(self.net.values, weights)
        for piece in observations.split(size, 1):
            variant = piece.shape, piece.dtype, weights.dtype
            graph = graphs.of(of_piece, {}, "finding values", variant)
            # Laid out as a graph's inputs are, for the same bits without one.
            found.append(graph(piece.contiguous() if self.needs_one_size else piece))
        return torch.cat(found, dim=1)

    def optimiser(self, plain: Optimiser) -> Optimiser:
        """The form of an optimiser with one Adam for all weights that this back end computes."""
        return plain

    def descent(self, loss: Loss, optimiser: Optimiser, dtype: torch.dtype) -> GradientDescent:
        loss = with_term(loss, extra) if (extra := self.workload.extra_loss) else loss
        return GradientDescent(self.net, loss, optimiser, dtype, self.workload.params.piece_rows)

    def updates(self, step: Step, graphs: Graphs) -> Updates:
        """The learner of an off-policy algorithm, whose one gradient step is `step`."""
        return Updates(step, graphs)


class KernelBackend(Backend):
    """A back end with hand-written kernels for some nets, and for the `losses` that it names.

    Its `descent` and `updates` ignore the Python function that they are given. The kernels work
    through runs and samples in blocks of their own, so nothing needs cutting up for them.
    """

    losses: ClassVar[frozenset[str]]

    @classmethod
    def suits(cls, workload: Workload) -> bool:
        return frozenset() < workload.losses <= cls.losses and workload.params.compile == "auto"

    def free_tiling(self) -> Tiling:
        return Tiling(self.workload.runs)

    def values(self, weights: Tensor, observations: Tensor) -> Tensor:
        return self.net.values(weights, observations)
