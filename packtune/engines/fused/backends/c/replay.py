"""The back end that computes the updates of DQN, SAC and TD3 in the kernel replay.c."""

from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.backends.base import Unsuited, Workload
from packtune.engines.fused.backends.c.binding import CBackend
from packtune.engines.fused.backends.c.structs import address, struct, struct_type
from packtune.engines.fused.backends.updates import Round, Step, Updates
from packtune.engines.fused.device.capture import Graphs
from packtune.engines.fused.numbers import Numbers
from packtune.engines.fused.state import Tensors

# In the order of the kernel's enum.
_ALGORITHMS = ("dqn", "sac", "td3")
_STATISTICS = 5
# Each net's field in the kernel's `Round`, and the prefix of its entries in the state.
_PREFIXES = {"policy": "", "critics": "critic_", "alpha": "alpha_"}


class CReplayBackend(CBackend):
    """The default for those algorithms on a CPU. The forward pass alone is still ppo.c's."""

    losses: ClassVar = frozenset(_ALGORITHMS)
    is_off_policy = True

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.kernel = self.load("replay")
        self.algorithm_number = _ALGORITHMS.index(workload.params.variant.lower())
        self.acting_scratch = torch.zeros(self.kernel.work_bytes(self.net.struct) // 4)
        axes = workload.setup.env.axes
        self.critic_net = self.critics.struct if axes else self.net.struct
        scales = self.critic_net.kept_alive["scales"]
        if axes and scales is not None and (scales[-axes:] != 1).any():
            raise Unsuited("the C kernel's critics take the action as it is")

    def updates(self, step: Step, graphs: Graphs) -> Updates:
        return KernelUpdates(self) if self.workload.losses else super().updates(step, graphs)


class KernelUpdates(Updates):
    """Takes a whole round of updates, for all runs, in one call of the kernel."""

    def __init__(self, backend: CReplayBackend) -> None:
        self._backend = backend
        self._bound_to: Numbers | None = None

    def _bind(self, state: Tensors, round_: Round, numbers: Numbers) -> None:
        """Build the kernel's `Round`, with all that stays the same for a whole iteration."""
        backend, (runs, updates, size) = self._backend, round_.drawn.shape
        values, names = backend.workload.params.as_dict(), struct_type("Trained").names
        own = [
            getattr(numbers, n, torch.zeros(runs, 1)) for n in struct_type("ReplayNumbers").names
        ]
        self._bound_to, self._statistics = numbers, torch.zeros(runs, _STATISTICS)
        goals = {}
        if other := round_.goals:
            count, width = other.stored.shape[2:]
            goals = {"goal_count": count, "goal_size": width - 2, "goal_first": other.first}
        self._struct = struct(
            "Round",
            algorithm=backend.algorithm_number,
            **{name: values.get(name, False) for name in ("tune_alpha", "double_q", "dueling")},
            huber=values.get("td_error_loss_fn") == "huber",
            moves_targets=not values["target_network_update_freq"],
            runs=runs,
            updates=updates,
            size=size,
            columns=round_.stored.table.shape[2],
            noises=round_.noise.shape[2],
            entry=round_.stored.observations.element_size(),
            in_bfloat16=values["precision"] == "bf16-mixed",
            policy_net=backend.net.struct,
            critic_net=backend.critic_net,
            **{
                net: struct("Trained", **{name: state.get(prefix + name) for name in names})
                for net, prefix in _PREFIXES.items()
            },
            **goals,
            numbers=torch.cat(own, dim=1),
            gradient=torch.empty(max(backend.net.size, backend.critic_net.size)),
            statistics=self._statistics,
        )
        self._scratch = torch.zeros(backend.kernel.round_scratch_bytes(self._struct) // 4)
        self._struct.scratch = address(self._scratch)

    def take(self, state: Tensors, round_: Round, numbers: Numbers) -> Tensor:
        if self._bound_to is not numbers:  # Each iteration has numbers of its own.
            self._bind(state, round_, numbers)
        bound, moves_actor = self._struct, np.array(round_.moves_actor, bool)
        observations, table = round_.stored
        bound.observations, bound.table = address(observations, observations.dtype), address(table)
        bound.noise, bound.drawn = address(round_.noise), address(round_.drawn, torch.int64)
        bound.learning, bound.moves_actor = round_.learning.ctypes.data, moves_actor.ctypes.data
        bound.spans = round_.spans.ctypes.data
        if goals := round_.goals:
            bound.other_goals, bound.waiting = address(goals.stored), goals.waiting.ctypes.data
        self._backend.kernel.take_round(bound)
        return self._statistics
