"""The back end that hands an off-policy algorithm's updates to the kernel in replay.c."""

import ctypes
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.compilers import c_compiler
from packtune.engines.fused.backends.base import Workload
from packtune.engines.fused.backends.c.binding import CBackend, KernelMlp
from packtune.engines.fused.backends.c.building import load_kernel
from packtune.engines.fused.backends.c.collecting import KernelCollector
from packtune.engines.fused.backends.c.structs import (
    NetStruct,
    ReplayNumbersStruct,
    RoundStruct,
    TrainedStruct,
    address,
)
from packtune.engines.fused.backends.collector import Collector, CollectorInputs
from packtune.engines.fused.backends.updates import Round, Step, Updates
from packtune.engines.fused.nets.base import Net
from packtune.engines.fused.nets.critics import TWIN_HEADS
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Tensors

# In the order of the kernel's enum.
_ALGORITHMS = ("dqn", "sac", "td3")
_STATISTICS = 5
_PREFIXES = {"policy": "", "critics": "critic_", "alpha": "alpha_"}


class KernelUpdates:
    """`Updates` that take a whole round, for all runs, in one call."""

    def __init__(self, workload: Workload, kernel: ctypes.CDLL, *nets: NetStruct) -> None:
        values, (loss,) = workload.params.as_dict(), workload.losses
        self._kernel, (policy, critic) = kernel, nets
        self._struct = RoundStruct(
            algorithm=_ALGORITHMS.index(loss),
            **{name: values.get(name, False) for name in ("tune_alpha", "double_q", "dueling")},
            huber=values.get("td_error_loss_fn") == "huber",
            moves_targets=not values["target_network_update_freq"],
            policy_net=ctypes.pointer(policy),
            critic_net=ctypes.pointer(critic),
        )
        self._gradient = torch.empty(max(net.towers * net.tower_size for net in nets))
        self._struct.gradient = address(self._gradient)
        self._bound: tuple[object, object] = None, None

    def _bind(self, state: Tensors, round_: Round, numbers: Numbers) -> None:
        """Point the struct at what stays the same for a whole iteration."""
        struct, runs = self._struct, len(round_.drawn)
        struct.runs, struct.updates, struct.size = round_.drawn.shape
        struct.columns, struct.noises = round_.stored.table.shape[2], round_.noise.shape[2]
        for net, prefix in _PREFIXES.items():
            names = (name for name, *_ in TrainedStruct._fields_ if prefix + name in state)
            setattr(struct, net, TrainedStruct(**{n: address(state[prefix + n]) for n in names}))
        columns = [
            getattr(numbers, n, torch.zeros(runs, 1)) for n, *_ in ReplayNumbersStruct._fields_
        ]
        self._numbers = torch.cat(columns, dim=1)
        self._scratch = torch.zeros(self._kernel.round_scratch_bytes(struct) // 4)
        struct.numbers, struct.scratch = address(self._numbers), address(self._scratch)
        self._statistics = torch.zeros(runs, _STATISTICS)
        struct.statistics = address(self._statistics)
        self._bound = state, numbers

    def take(self, state: Tensors, round_: Round, numbers: Numbers) -> Tensor:
        if self._bound[0] is not state or self._bound[1] is not numbers:
            self._bind(state, round_, numbers)
        struct, moves_actor = self._struct, np.array(round_.moves_actor, bool)
        struct.observations, struct.table = map(address, round_.stored)
        struct.noise, struct.drawn = address(round_.noise), address(round_.drawn, torch.int64)
        struct.learning, struct.moves_actor = round_.learning.ctypes.data, moves_actor.ctypes.data
        struct.spans = round_.spans.ctypes.data
        self._kernel.take_round(struct)
        return self._statistics

    def close(self) -> None:
        self._bound = None, None


class CReplayBackend(CBackend):
    """Acts with the layers of PPO's kernel, and learns in a kernel of its own."""

    losses: ClassVar = frozenset(_ALGORITHMS)

    def make_net(self) -> Net:
        self._kernel = load_kernel(self.workload.params.fcnet_activation, c_compiler(), "replay")
        return super().make_net()

    def updates(self, step: Step, captures: bool, notes: list[str]) -> Updates:
        work, critics = self.workload, self._mlp
        if work.env.axes:
            inputs = replace(work.env, observation_size=work.env.observation_size + work.env.axes)
            critics = KernelMlp(replace(work, env=inputs, heads=TWIN_HEADS), c_compiler())
        return KernelUpdates(work, self._kernel, self._mlp.struct, critics.struct)

    @property
    def has_collector(self) -> bool:
        return self.acts_in_one_call

    def collector(self, inputs: CollectorInputs) -> Collector:
        (loss,) = self.workload.losses
        return KernelCollector(self._kernel, _ALGORITHMS.index(loss), self._mlp.struct, inputs)
