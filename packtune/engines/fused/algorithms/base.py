"""The contract between a stack and the algorithm that it trains with."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from inspect import getattr_static
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from packtune.engines.fused.backends.base import ActingBatch, Backend, Workload
from packtune.engines.fused.device.transfers import PhaseClock
from packtune.engines.fused.draws import Draws, draws_for
from packtune.engines.fused.members import Member
from packtune.engines.fused.nets.base import HeadLayout
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.replay.buffers import Replay
from packtune.engines.fused.sampling.steps import LentEnvs, Outcomes, PolicyInput
from packtune.engines.fused.state import Arrays, Tensors
from packtune.envs.stepping.metrics import METRICS
from packtune.hyperparameters.env_facts import EnvFacts
from packtune.hyperparameters.groups.stackable import StackableParams

P = TypeVar("P", bound=StackableParams)


@dataclass(frozen=True)
class StackSetup:
    """What an algorithm is built for. `folder` is where a user's model lies.

    `on_gpu_path` is as in `ProcessDevice`. `notes` gathers what the report should say of every run.
    With `has_schedules`, a run's numbers may come to differ from all that the stack begins with.
    """

    env: EnvFacts
    action_space: gym.Space[Any]
    folder: Path
    device: torch.device
    on_gpu_path: bool = False
    has_schedules: bool = False
    notes: list[str] = field(default_factory=list)

    @property
    def draws(self) -> Draws:
        return draws_for(self.device, self.on_gpu_path)


class Decision(NamedTuple):
    """One step of a policy in N envs."""

    outputs: Tensor  # [runs, k, N]: whatever the update wants to know of the net's outputs
    actions: Tensor  # [runs, A, N]: as the update wants them
    env_actions: Tensor  # [runs, N] or [runs, N, A]: as the envs take them


class Rollout(NamedTuple):
    """What an update learns from: T steps of N envs.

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
        """One rollout from those of several groups of envs."""

        def join(name: str, axis: int) -> Any:
            fields = (getattr(part, name) for part in parts)
            return tree_map(lambda *each: torch.cat(each, dim=axis), *fields)

        return Rollout(*(join(n, 3 if n in ("outputs", "actions") else 2) for n in Rollout._fields))


class Update(NamedTuple):
    """The columns that an update adds to each run's history.

    A run has diverged once a column whose name ends in `_loss` is not finite.
    """

    names: Sequence[str]
    statistics: Tensor  # [runs, len(names)]
    occasional: Mapping[int, dict[str, float]] = {}  # More columns, by the rows that have them.


ActingNet = Callable[[Tensor], Tensor]
"""A net with its weights bound: observations [runs, N, features] -> outputs [runs, k, N]."""


class FusedAlgorithm(ABC, Generic[P]):
    """Learns for every run of a stack at once: `initial_state`, then `act` and `update` in turn.

    The stack owns the state and saves it, so an algorithm keeps nothing of a run in itself. Three
    rules keep a run's bits the same in any stack and after a resume:

    - Compute each row from that row alone.
    - Draw random numbers only from `setup.draws`, or from a member's own streams.
    - Change the state's tensors in place. Rows may leave between iterations.
    """

    backend: Backend
    info_defaults: Mapping[str, np.ndarray] = {}
    """The keys of the env's `info` that it reads, such as an action mask. Each has the value of one
    env that stands in where the env gives none."""

    losses: ClassVar[frozenset[str]] = frozenset()
    """Names for what it computes, by which a back end with hand-written kernels knows it."""
    kept_by_kernels: ClassVar[Collection[str]] = ("initial_state", "draw_noise", "update", "close")
    """The methods that run on every back end. A subclass that overrides any other runs in torch."""

    replay: Replay | None = None
    """Its runs' replay buffers, which the stack saves beside the state."""
    changes_members: ClassVar[bool] = True
    """Whether it uses a member's streams or buffer. If not, a GPU may work an iteration ahead."""

    def __init__(self, stack: Sequence[P], setup: StackSetup) -> None:
        """`stack` holds each run's parameters. They differ only in what `Numbers` will hold."""
        self.params, self.setup, self._runs = stack[0], setup, len(stack)
        self.captures = self.params.captures_graphs(setup.device.type == "cuda")

    def workload(self, heads: HeadLayout) -> Workload:
        setup, losses = self.setup, self._losses_by_hand()
        where = setup.folder, setup.device, setup.on_gpu_path
        return Workload(self.params, setup.env, heads, losses, self._runs, *where)

    def _losses_by_hand(self) -> frozenset[str]:
        """Its `losses`, unless a subclass has changed anything that a kernel would pass over."""
        own = type(self)
        named_by = next(each for each in own.__mro__ if "losses" in vars(each))
        names = {"__init__", *(name for name in dir(named_by) if not name.startswith("__"))}
        is_same = all(
            getattr_static(own, name) is getattr_static(named_by, name)
            for name in names - {*self.kept_by_kernels, "_abc_impl"}
        )
        return self.losses if is_same else frozenset()

    @abstractmethod
    def initial_state(self, params: P, generator: np.random.Generator) -> Arrays:
        """One run's state before training. Its fingerprint hashes the flat vector `weights`."""

    def initial_memory(self, envs: int) -> Arrays:
        """What one run's policy carries from step to step, for this many new envs."""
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

    @property
    def acts_in_one_call(self) -> bool:
        """Whether `acting_batch` can take the place of `act` for envs on the host."""
        return False

    def acting_batch(self, state: Tensors, latest: PolicyInput, noise: Tensor) -> ActingBatch:
        """Get ready to act for a whole rollout. The envs keep `latest` up to date, in place."""
        raise NotImplementedError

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

    @property
    def takes_rounds_in_place(self) -> bool:
        """Whether `rounds_in_place` can replace `act` and `update` for envs on the host."""
        return False

    def rounds_in_place(
        self,
        members: Sequence[Member],
        state: Tensors,
        envs: LentEnvs,
        numbers: Numbers,
        clock: PhaseClock,
    ) -> Update:
        """Play and learn for a whole iteration."""
        raise NotImplementedError

    @property
    @abstractmethod
    def learner_dtype(self) -> torch.dtype | None:
        """What the nets put out in the latest update."""

    def policy_weights(self, weights: Tensor) -> Tensors:
        """What one run needs to act, by name, from its weights [1, size]."""
        return self.backend.net.named_policy(weights)

    def set_policy_weights(self, weights: Tensor, named: Tensors) -> None:
        """The reverse of `policy_weights`, in place."""
        self.backend.net.set_named_policy(weights, named)

    def adopt_policy(self, state: Tensors, row: int) -> None:
        """Bring the rest of a run's state into line with `weights` that came from elsewhere."""

    def close(self) -> None:
        """Let go of what holds device memory."""
