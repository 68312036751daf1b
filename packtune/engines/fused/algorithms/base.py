"""The contract between a stack and the algorithm that it trains with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import getattr_static
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.backends.base import Backend, StackSetup, Workload
from packtune.engines.fused.device.capture import Graphs
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.envs.steps import Outcomes, PolicyInput
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Replay
from packtune.engines.fused.state import MOMENTS, Arrays, Tensors
from packtune.envs.stepping.metrics import METRICS
from packtune.envs.stepping.run_envs import FINAL
from packtune.hyperparameters.groups.stackable import StackableParams

P = TypeVar("P", bound=StackableParams)


class Decision(NamedTuple):
    """The actions that a policy has chosen for one step of N envs."""

    outputs: Tensor  # [runs, k, N]: whatever the update wants to know of the net's outputs
    actions: Tensor  # [runs, A, N]: as the update wants them
    env_actions: Tensor  # [runs, N] or [runs, N, A]: as the envs take them


class Rollout(NamedTuple):
    """The batch that an update learns from: T steps of each run's N envs.

    `terminated` ends the bootstrap, and `done` ends the episode. `real` is false on the step that
    an env spends on its reset, from which nothing may be learnt. An env that `resets_at_once` has
    no such step, and `info[FINAL]` has the last observation of each episode that it cut short.
    """

    observations: Tensor  # [runs, T + 1, N, features], float32 or uint8
    outputs: Tensor  # [runs, k, T, N]
    actions: Tensor  # [runs, A, T, N]
    rewards: Tensor  # [runs, T, N], like the next three
    terminated: Tensor
    done: Tensor
    real: Tensor
    info: Tensors  # [runs, T + 1, N, ...], beside each observation
    scores: Tensor  # [runs, T, N]: the rewards before any wrapper has changed them

    @property
    def outcomes(self) -> Outcomes:
        metrics = {METRICS: self.info[METRICS][:, 1:]} if METRICS in self.info else {}
        return Outcomes(self.rewards, self.done, self.real, self.scores, metrics)

    @staticmethod
    def joined(parts: Sequence["Rollout"]) -> "Rollout":
        """Join the rollouts of several groups of envs, side by side."""

        def join(name: str, axis: int) -> Any:
            fields = (getattr(part, name) for part in parts)
            return tree_map(lambda *each: torch.cat(each, dim=axis), *fields)

        return Rollout(*(join(n, 3 if n in ("outputs", "actions") else 2) for n in Rollout._fields))

    @staticmethod
    def chained(parts: Sequence["Rollout"]) -> "Rollout":
        """Join rollouts of the same envs, one after another in time."""

        def overlapping(*each: Tensor) -> Tensor:
            return torch.cat([*(part[:, :-1] for part in each[:-1]), each[-1]], dim=1)

        def chain(name: str) -> Any:
            fields = [getattr(part, name) for part in parts]
            if name in ("observations", "info"):
                return tree_map(overlapping, *fields)
            return torch.cat(fields, dim=2 if name in ("outputs", "actions") else 1)

        assert FINAL not in parts[0].info, "its first step is only a filler"
        return Rollout(*map(chain, Rollout._fields)) if parts[1:] else parts[0]


class Update(NamedTuple):
    """The columns that an update adds to each run's history.

    A run has diverged once a column whose name ends in `_loss` is not finite.
    """

    names: Sequence[str]
    statistics: Tensor  # [runs, len(names)]
    occasional: Mapping[int, dict[str, float]] = {}  # More columns, by the rows that have them.


ActingNet = Callable[[Tensor], Tensor]
"""A net with its weights bound: observations [runs, N, features] -> outputs [runs, k, N]."""


class Learner(ABC, Generic[P]):
    """What a stack itself needs of that which it trains: one algorithm, or one for each group.

    The stack owns the state and saves it, so a learner keeps nothing of a run in itself. Three
    rules keep a run's bits the same in any stack and after a resume:

    - Compute each row from that row alone.
    - Draw random numbers only from `setup.draws`, or from a member's own streams.
    - Change the state's tensors in place. Rows may leave between iterations.
    """

    backend: Backend
    replay: Replay | None = None
    """The runs' replay buffers, if it is off-policy. The stack saves them beside the state."""
    changes_members: ClassVar[bool] = True
    """Whether it uses a member's streams or buffer. If not, a GPU may work an iteration ahead."""

    def __init__(self, stack: Sequence[P], setup: StackSetup) -> None:
        """`stack` holds each run's parameters. They differ only in what `Numbers` will hold."""
        self.params, self.setup, self._runs = stack[0], setup, len(stack)
        self.graphs = Graphs(self.params.captures_graphs(setup.device.type == "cuda"), setup.notes)

    @abstractmethod
    def initial_state(self, params: P, generator: np.random.Generator) -> Arrays:
        """One run's state before training. Its fingerprint hashes the flat vector `weights`."""

    def named_policy(self, policy: Tensors) -> Tensors:
        """The contents of a run's policy file, from its row of each of `policy_names`."""
        others = {name: each for name, each in policy.items() if name != "weights"}
        return self.backend.net.named_policy(policy["weights"][None]) | others

    def set_named_policy(self, state: Tensors, row: int, named: Tensors) -> None:
        """The reverse of `named_policy`, in place."""
        if MOMENTS in named:
            state[MOMENTS][row] = named[MOMENTS]
        of_net = {name: each for name, each in named.items() if name != MOMENTS}
        self.backend.net.set_named_policy(state["weights"][row : row + 1], of_net)

    def adopt_policy(self, state: Tensors, row: int) -> None:
        """Called after `start_from` has set a run's `weights`, for example to copy its target."""

    @property
    @abstractmethod
    def learner_dtype(self) -> torch.dtype | None:
        """The dtype of the nets' outputs in the latest update, for the run's record."""

    def close(self) -> None:
        """Free the device memory that it holds."""
        self.graphs.close()


MakeLearner = Callable[[Sequence[Any], StackSetup], Learner[Any]]


class FusedAlgorithm(Learner[P]):
    """Learns for every run of a stack at once: `initial_state`, then `act` and `update` in turn."""

    info_defaults: Mapping[str, np.ndarray] = {}
    """The keys of the env's `info` that it reads, such as an action mask. Each has the value of one
    env that stands in where the env gives none."""

    losses: ClassVar[frozenset[str]] = frozenset()
    """Names of its losses. A `KernelBackend` takes the algorithm if it implements them all."""
    kept_by_kernels: ClassVar[Collection[str]] = ("initial_state", "draw_noise", "update", "close")
    """The methods that run on every back end. A subclass that overrides any other runs in torch."""

    def workload(self, heads: HeadLayout) -> Workload:
        """What to ask `choose_backend` for, given the heads of the net that acts."""
        return Workload(self.params, self.setup, heads, self._losses_by_hand(), self._runs)

    def _losses_by_hand(self) -> frozenset[str]:
        """Its `losses`; none if a subclass overrides a method that a kernel would replace."""
        own = type(self)
        named_by = next(each for each in own.__mro__ if "losses" in vars(each))
        names = {"__init__", *(name for name in dir(named_by) if not name.startswith("__"))}
        is_same = all(
            getattr_static(own, name) is getattr_static(named_by, name)
            for name in names - {*self.kept_by_kernels, "_abc_impl"}
        )
        return self.losses if is_same else frozenset()

    def initial_memory(self, envs: int) -> Arrays:
        """One run's recurrent state for this many new envs, which `act` gets as `memory`."""
        return {}

    def acting_net(self, weights: Tensor) -> ActingNet:
        """Bind the net for `act` to these weights. It is called once a rollout."""
        return self.backend.net.policy(weights)

    @abstractmethod
    def draw_noise(self, members: Sequence[Member], steps: int) -> Tensor:
        """The random numbers of `act` for a whole rollout, as [runs, steps, ...]."""

    @abstractmethod
    def act(
        self, net: ActingNet, step: PolicyInput, memory: Tensors, noise: Tensor | None
    ) -> Decision:
        """Choose each env's action, greedily if there is no noise. `memory` changes in place."""

    @abstractmethod
    def update(
        self,
        members: Sequence[Member],
        state: Tensors,
        rollout: Rollout,
        numbers: Numbers,
        clock: PhaseClock,
    ) -> Update | None:
        """Learn from a rollout, and tell `clock` as each phase ends.

        Where an iteration has several rounds, only the last one need give a result.
        """

    def try_own_losses(self, numbers: Numbers, generator: np.random.Generator) -> None:
        """Call any losses that the user has written on a made-up minibatch of one run."""
