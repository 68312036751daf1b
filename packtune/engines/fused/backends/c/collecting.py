"""Explores and stores for a whole stack in two calls a step. collecting.h is the other side."""

import ctypes

import numpy as np
import torch
from torch import Tensor

from packtune.engines.fused.backends.c.structs import CollectingStruct, NetStruct, address
from packtune.engines.fused.backends.collector import CollectorInputs
from packtune.envs.spaces.masks import MASK
from packtune.envs.stepping.run_envs import FINAL


class KernelCollector:
    """A `Collector`. `algorithm` is of the kernel's enum."""

    def __init__(
        self, kernel: ctypes.CDLL, algorithm: int, net: NetStruct, inputs: CollectorInputs
    ) -> None:
        self._kernel, self._members, latest = kernel, inputs.members, inputs.latest
        (runs, envs, _), replay = latest.observations.shape, inputs.replay
        self._stored = np.array([member.stored for member in inputs.members], np.int64)
        self.env_actions = np.empty((runs, envs, net.choices + net.axes), np.float32)
        self._arrays = {
            "weights": inputs.weights.numpy(),
            "bounds": np.array(inputs.axes, np.float32),
            "gamma": inputs.numbers.gamma.numpy(),
            "reward_scale": inputs.numbers.reward_scale.numpy(),
            "seen": latest.observations,
            "final": latest.info.get(FINAL),
            "mask": latest.info.get(MASK),
            "outcomes": latest.outcomes,
            "slots": np.array([member.slot for member in inputs.members], np.int64),
            "stored": self._stored,
            "done": inputs.done.numpy().copy(),
            "acted_on": np.empty_like(latest.observations),
            "actions": np.empty_like(self.env_actions),
            "env_actions": self.env_actions,
            **{name: each.numpy() for name, each in replay.stored._asdict().items()},
            "scratch": np.zeros(kernel.work_bytes(net), np.uint8),
        }
        self._struct = CollectingStruct(
            algorithm=algorithm,
            clip_rewards=inputs.clip_rewards,
            runs=runs,
            envs=envs,
            capacity=replay.capacity,
            rows=replay.rows,
            columns=replay.stored.table.shape[2],
            net=ctypes.pointer(net),
            **{name: each.ctypes.data for name, each in self._arrays.items() if each is not None},
        )
        self._noise = torch.empty(0)

    def begin_round(self, noise: Tensor) -> None:
        self._noise, struct = noise.contiguous(), self._struct
        struct.noise, (struct.steps, struct.noises) = address(self._noise), noise.shape[1:3]

    def explore(self, step: int) -> None:
        self._kernel.explore(self._struct, step)

    def store(self) -> None:
        self._kernel.store(self._struct)

    def end_round(self) -> None:
        for member, stored in zip(self._members, self._stored.tolist(), strict=True):
            member.stored = stored
